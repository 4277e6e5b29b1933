"""Learning the exit code of each stage of the pipeline that ends a command.

`pipefail` would change what `&&`, `||` and `set -e` do, and a trap would clash with the command's
own. So one statement is added after the command, which copies PIPESTATUS to a file and leaves `$?`
and `$_` as they were. It needs nothing that bash 3.2 lacks.
"""

import os
import re
import shlex
import tempfile
from contextlib import suppress
from pathlib import Path

from soba.policy.shell_structure import Pipeline, line_ending

# The subshell keeps its variables to itself, `&&` keeps a failure from `set -e` and an ERR trap,
# and the outer redirection hides the trace of `set -x`.
_STATEMENT = (
    '{{ (builtin set -- "$?" "${{PIPESTATUS[@]}}"; builtin echo "$@" >>{path}; builtin exit "$1")'
    ' && : "$_"; }} 2>/dev/null'
)
# A command that would see the added statement, or run on into it, is left as it is.
_WOULD_NOTICE = re.compile(
    r"\A(?>.*?\btrap\b).*(?:DEBUG|CHLD|PIPESTATUS|BASH_COMMAND)"
    r"|\bset\s+(?:-\w+\s+)*-(?:\w*v|\w*o\s+verbose)"
    r"|BASH_(?:EXECUTION_STRING|XTRACEFD)|\bulimit\s+-\w*[fnu]|\\\Z",
    re.DOTALL,
)
_REPORT = re.compile(rb"0((?: \d{1,3})* 0|)\n")


class StageProbe:
    """A command's text with the added statement, and the file that the statement writes to."""

    def __init__(self, command: str, folder: Path | None) -> None:
        """The shell must be able to write to `folder`. None is the system's temp folder."""
        self.command = command
        self.script = command
        """What the shell is to run. It is `command` itself, unless that ends in a pipeline."""
        self._ending = line_ending(command)
        self._file: tuple[int, str] | None = None
        if self._ending.pipelines and not _WOULD_NOTICE.search(command):
            with suppress(OSError, UnicodeError):  # the stages then stay unknown
                source = command.encode()
                self._file = tempfile.mkstemp(prefix=".stages-", dir=folder)
                statement = _STATEMENT.format(path=shlex.quote(self._file[1]))
                self.script = _insert(source, statement, self._ending.subshell_end)

    def stages(self) -> tuple[Pipeline, list[int]] | None:
        """The last pipeline and its exit codes, after the command has exited with 0.

        Both are empty if the command ended in something else. None means that it is not known.
        """
        if not (self._file and (report := _REPORT.fullmatch(os.pread(self._file[0], 4096, 0)))):
            return None
        codes = [int(code) for code in report[1].split()]
        matches = [pipeline for pipeline in self._ending.pipelines if len(pipeline) == len(codes)]
        if not matches:
            return None if self._ending.nested else ((), [])
        # Either side of `a | b || c | d` may have run. A stage in which they differ has no name.
        stages = (set(same) for same in zip(*matches, strict=True))
        return tuple(words.pop() if len(words) == 1 else (None,) for words in stages), codes

    def close(self) -> None:
        """Remove the file."""
        if self._file:
            os.close(self._file[0])
            with suppress(OSError):
                os.unlink(self._file[1])


def _insert(source: bytes, statement: str, subshell_end: int | None) -> str:
    """Add `statement` to the end of a command, or of its last subshell, and move no other line."""
    if subshell_end is None:
        return f"{source.decode()}\n{statement}"
    before, after = source[:subshell_end].decode(), source[subshell_end:].decode()
    terminated = re.search(r"(?<!\\)[;\n](?:[ \t]|\\\n)*\Z", before)
    return f"{before}{' ' if terminated else '; '}{statement} {after}"
