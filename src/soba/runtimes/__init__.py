"""The runtimes: providers under Soba's own loop, and agents that bring their own."""
