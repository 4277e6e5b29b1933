"""The errors that a change to files introduced, from language servers and syntax checks."""

from soba.tools.diagnostics.change import FileChange
from soba.tools.diagnostics.reporter import Diagnostics

__all__ = ["Diagnostics", "FileChange"]
