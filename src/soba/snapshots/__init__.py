"""Snapshots of a workspace, which show what a run changed and let it be undone."""
