"""Compaction, which keeps a conversation inside the model's window. The loop sees only a Model."""
