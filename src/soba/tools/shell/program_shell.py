"""The shell that becomes a hook or a server, once its sandbox is set up and is being watched.

A repository chose the program's variables and its folder. So both take effect inside the sandbox,
and nothing that runs before it, such as bwrap or Soba's Python, gets them.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from soba.core.errors import ToolError

RELEASE = b"\n"
"""The input for which the shell waits. If its input ends first, the program never runs."""

# The script is in the environment, as other users can read a command line, and it can hold tokens.
_SCRIPT_VARIABLE = "SOBA_START"
# `read` takes one byte at a time from a pipe, and so leaves the rest to the program.
_WAIT = f'read -r SOBA_LINE && eval "${_SCRIPT_VARIABLE}"'
_EXPORTABLE = re.compile(r"(?!(E?UID|PPID|SHELLOPTS|BASHOPTS)$)[A-Za-z_][A-Za-z0-9_]*")
"""The names that a shell can export. Where /bin/sh is bash, a few are read-only."""


def program_shell(
    argv: Sequence[str], variables: Mapping[str, str], folder: Path
) -> tuple[list[str], dict[str, str]]:
    """Return the command line and the environment of a shell that runs `argv` after RELEASE.

    Raises ToolError for what no program can be given.
    """
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise ToolError(f"The variable {name!r} has an invalid name, or holds a NUL character.")
    if any("\0" in word for word in argv):
        raise ToolError("Its command holds a NUL character.")
    pairs = {name: shlex.quote(f"{name}={value}") for name, value in variables.items()}
    exports = "".join(f"export {pairs[name]}; " for name in pairs if _EXPORTABLE.fullmatch(name))
    others = " ".join(pairs[name] for name in pairs if not _EXPORTABLE.fullmatch(name))
    script = (
        f"cd {shlex.quote(str(folder))} || exit; unset {_SCRIPT_VARIABLE} OLDPWD; {exports}"
        f'exec {f"/usr/bin/env -- {others} " if others else ""}"$@"'
    )
    return ["/bin/sh", "-c", _WAIT, "sh", *argv], {_SCRIPT_VARIABLE: script}
