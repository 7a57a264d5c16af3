"""The code that runs in the container. It may import the standard library only."""
