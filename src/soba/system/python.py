"""Running a short script of Soba's in a new Python process."""

import os
import sys
from functools import cache

_INTERPRETER = os.path.realpath(sys.executable or "")
"""Resolved once, as a command may be able to change a link on the way to it."""


def isolated_python(script: str) -> list[str]:
    """The command line that runs `script` with the standard library alone.

    Nothing in the workspace, the environment or a .pth file can add code to it. Raises OSError in
    a bundled app, whose executable is no interpreter.
    """
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this app has no Python interpreter to start")
    return [_INTERPRETER, "-I", "-S", "-B", "-c", script]


@cache
def startup_paths() -> tuple[str, ...]:
    """The paths, present or not, by which what `isolated_python` runs could be changed."""
    folder, library = os.path.dirname(_INTERPRETER), os.path.realpath(os.path.dirname(os.__file__))
    archive = f"python{sys.version_info.major}{sys.version_info.minor}.zip"
    return (
        _INTERPRETER,
        os.path.join(folder, "pyvenv.cfg"),
        os.path.join(os.path.dirname(folder), "pyvenv.cfg"),
        os.path.join(os.path.dirname(library), archive),
        library,
    )
