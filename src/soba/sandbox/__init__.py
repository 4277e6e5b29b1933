"""Confining a command: a policy says what it may touch, and a back end enforces that."""
