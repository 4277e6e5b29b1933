"""Deciding which runtime and model serve a run: by the settings, or by matching offers."""
