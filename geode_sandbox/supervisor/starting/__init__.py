"""From a session's options to a container with its workspace in it."""
