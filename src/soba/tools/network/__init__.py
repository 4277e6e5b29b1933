"""The ways through the sandbox's private network: the proxy, and the hosts that it may reach."""
