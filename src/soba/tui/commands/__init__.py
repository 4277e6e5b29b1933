"""Slash commands. Each group is a module with a `COMMANDS` tuple, which `registry` collects."""
