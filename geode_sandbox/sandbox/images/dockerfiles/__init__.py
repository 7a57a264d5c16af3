"""Reading somebody else's Dockerfile, and writing it anew. Nothing here does any I/O."""
