"""The user's hooks: commands and Python functions that speak Claude Code's hook protocol."""
