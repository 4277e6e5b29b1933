"""The agent loop. It is handed a model, a toolset and an approver, and imports none of them."""
