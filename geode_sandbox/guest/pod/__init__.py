"""What a Kubernetes pod needs beyond the guest itself."""
