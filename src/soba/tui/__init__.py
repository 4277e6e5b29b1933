"""The interactive terminal interface. It only consumes a session's events and calls its methods."""
