"""Runs Harbor and Terminal-Bench tasks, and reports on the results."""
