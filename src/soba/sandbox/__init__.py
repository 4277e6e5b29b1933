"""Sandboxing commands: a profile says what one may touch, and a back end enforces that."""
