"""Slack, Discord and Telegram. Each has a file that only connects; the rest is shared."""
