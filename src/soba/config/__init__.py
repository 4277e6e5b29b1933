"""Configuration: the settings, the files that hold them, and how their layers combine."""
