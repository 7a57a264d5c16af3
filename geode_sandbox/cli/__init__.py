"""Arguments in, rich output out."""
