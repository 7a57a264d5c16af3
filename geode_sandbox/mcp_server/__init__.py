"""Our own MCP server: the agent, and the container's tools, for other hosts."""
