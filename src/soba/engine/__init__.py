"""Runs: the runner, the tool pipeline, Soba's own loop and compaction.

The engine is handed its model and its tools, and imports neither.
"""
