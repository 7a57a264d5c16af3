"""The backend for this machine's Docker or Podman."""
