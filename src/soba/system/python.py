"""Running a short script of Soba's in a new Python process."""

import os
import sys


def isolated_python(script: str) -> list[str]:
    """The command line that runs `script` with the standard library alone.

    Nothing in the workspace, the environment or a .pth file can add code to it. Raises OSError in
    a bundled app, whose executable is no interpreter.
    """
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this app has no Python interpreter to start")
    return [os.path.realpath(sys.executable), "-I", "-S", "-B", "-c", script]
