"""Checking that an optional group of dependencies (a package extra) is installed."""

import importlib.util
import shlex
import sys

from soba.core.errors import ConfigError


def require_extra(extra: str, *modules: str) -> None:
    """Raise ConfigError, with the command that installs `extra`, if any of `modules` is missing."""
    if all(importlib.util.find_spec(module) for module in modules):
        return
    from importlib.metadata import requires

    # The command lists the extra's packages, as Soba itself is not on a package index.
    entries = (entry.partition(";") for entry in requires("soba-agent") or ())
    packages = [name.strip() for name, _, marker in entries if extra in marker]
    if importlib.util.find_spec("pip"):
        command = [sys.executable, "-m", "pip", "install", *packages]
    else:
        command = ["uv", "pip", "install", "--python", sys.executable, *packages]
    raise ConfigError(f"This needs Soba's `{extra}` extra. Install it:\n  {shlex.join(command)}")
