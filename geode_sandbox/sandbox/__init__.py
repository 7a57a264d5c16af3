"""The host's side of the container: engine, images, channel and workspace."""
