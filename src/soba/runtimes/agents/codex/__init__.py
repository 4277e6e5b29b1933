"""Codex, driven through `codex app-server`."""

from soba.runtimes.agents.codex.detection import probe
from soba.runtimes.agents.codex.session import run
from soba.runtimes.agents.codex.settings import KEY_VARIABLES

__all__ = ["KEY_VARIABLES", "probe", "run"]
