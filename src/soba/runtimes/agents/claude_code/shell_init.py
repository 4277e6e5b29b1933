"""The script that Claude Code's shell runs before each command."""

import contextlib
import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

# Claude Code gives each command a process group, and leaves it running after `&` or if it is
# itself killed. So each group gets a watcher, which ends the group when Soba's end of a pipe
# closes. Unlike a list of group ids, this cannot hit an id that has been used again.
_SCRIPT = """\
( /bin/sh -c 'read _; kill -s KILL 0' >/dev/null 2>&1 <{pipe} & )
. {variables}
"""

# Unsets the exported variables, in bash or zsh. The shell lists them itself, since the user's
# settings and profile add some. CLAUDE_CODE_EXECPATH stays, since Claude Code's own `grep` and
# `find` are shell functions that need it.
_CLEAR_ENVIRONMENT = """\
for _soba in $(/usr/bin/env | while IFS='=' read -r name rest; do
  case $name in
    (''|[0-9]*|*[!A-Za-z0-9_]*|_|PWD|CLAUDE_CODE_EXECPATH) ;;
    (*) echo "$name" ;;
  esac
done); do unset "$_soba" 2>/dev/null; done
unset _soba
"""


@contextlib.contextmanager
def shell_init_script(environment: Mapping[str, str]) -> Iterator[str]:
    """Write the script to a temporary folder, and yield its path.

    Commands that run it get only `environment`, and do not outlive the block.
    """
    # Not in the session's temp folder, where the file tools could rewrite it.
    with tempfile.TemporaryDirectory(prefix="soba-claude-") as folder:
        script, pipe = Path(folder, "prelude.sh"), Path(folder, "alive")
        os.mkfifo(pipe)
        variables = Path(folder, "variables.sh")  # separate, as the script's text shows in `ps`
        exports = (
            f"export {name}={shlex.quote(value)}\n"
            for name, value in environment.items()
            if name.isascii() and name.isidentifier()
        )
        variables.write_bytes(os.fsencode(_CLEAR_ENVIRONMENT + "".join(exports)))
        script.write_text(
            _SCRIPT.format(pipe=shlex.quote(str(pipe)), variables=shlex.quote(str(variables)))
        )
        pipe_fd = os.open(pipe, os.O_RDWR)
        try:
            yield str(script)
        finally:
            pipe.unlink(missing_ok=True)
            os.close(pipe_fd)
