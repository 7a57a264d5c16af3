"""What the operator chooses: policies, settings and folders."""
