"""We and our peers, each a program that runs in an environment of its own and times itself."""
