"""Copying a Claude Code or Codex set-up into the user's own configuration."""
