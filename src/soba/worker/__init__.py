"""The process on a user's machine that connects to hubs and enforces the owner's grants."""
