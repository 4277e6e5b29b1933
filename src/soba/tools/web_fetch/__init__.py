"""The `web_fetch` tool. Only `tool.py` is imported before its first call."""

from soba.tools.web_fetch.tool import WebFetchTool

__all__ = ["WebFetchTool"]
