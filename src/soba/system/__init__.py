"""The operating system: child processes, HTTP clients, files and git, each implemented once."""
