"""The tools that a model can call: files, search, the shell, plans, web search and MCP."""
