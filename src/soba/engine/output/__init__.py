"""Typed results: asking a model for JSON that meets a schema, and validating it."""
