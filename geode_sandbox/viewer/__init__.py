"""Sessions in a browser. It reads the state folder, and so needs no daemon."""
