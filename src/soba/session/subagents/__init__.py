"""Sub-agents: their definitions, the `task` tool, and the environment of their runs."""
