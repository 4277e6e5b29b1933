"""The web pages of machine owners and of the hub's operator, rendered on the server."""
