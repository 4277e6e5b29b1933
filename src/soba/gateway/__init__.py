"""Inbound API formats: an app's request, answered by a model on any wire."""
