"""The operator's own code: hooks, which decide and fail closed, and observers, which cannot."""
