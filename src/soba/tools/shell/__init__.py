"""The `bash` tool."""

from soba.tools.shell.tool import BashTool

__all__ = ["BashTool"]
