"""`codemode serve`: runs, sessions, the model's tool and MCP, over HTTP."""
