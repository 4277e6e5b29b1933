"""Clients for model providers: wire formats, model discovery, reasoning controls and retries."""
