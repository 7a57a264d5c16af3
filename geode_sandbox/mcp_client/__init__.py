"""Talking to other people's MCP servers. All that one sends is untrusted."""
