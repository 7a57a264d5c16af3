"""Jobs: prompts that the daemon runs at set times."""
