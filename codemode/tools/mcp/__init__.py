"""The client side of MCP: the tools of configured servers, for scripts to call."""
