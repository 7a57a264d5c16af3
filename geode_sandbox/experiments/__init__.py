"""Running Crucible: campaigns, their producers and assays, and the sealed test."""
