"""Testing an app that uses Soba, with no server and no model."""

from soba.testing.requests import Request
from soba.testing.script import Failure, ToolCall
from soba.testing.scripted_model import ScriptedModel

__all__ = ["Failure", "Request", "ScriptedModel", "ToolCall"]
