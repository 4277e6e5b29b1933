"""Inbound API formats: an app's request, answered by a model on any wire.

Each format is a package that has an `api_format.ApiFormat`. It forwards a request to a provider
that speaks the same format, and otherwise parses it into a `GatewayRequest` for `translation`.
"""
