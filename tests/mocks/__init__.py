"""Strict loopback servers for the three model APIs. `server.py` describes their scripts."""
