"""Handing bash a command that is too long to be one argument.

It goes through the shell's own input pipe. A file would have to be where a sandbox can read it,
and there another command could change it after its approval.
"""

import os

from soba.core.errors import ToolError
from soba.policy.shell_parser import syntax_tree

_MAX_ARGUMENT_BYTES = (128 << 10) - 1
"""Linux's limit on one argument, less its closing NUL."""
_MAX_COMMAND_BYTES = 4 << 20
# The policy skips over quoted text, but takes time for each node, and more for a deep one.
_MAX_SYNTAX_NODES = 100_000
_MAX_SYNTAX_DEPTH = 200

# It is one line, so that line numbers are the command's own, and uses only builtins, so that PATH
# has no say. A command that is cut short fails `read`, and none of it runs. `-d` takes a system
# call for each byte, but bash 3.2 has no `-N`.
_LOADER = (
    "if ((BASH_VERSINFO > 3)); then LC_ALL=C IFS= read -rN {size} BASH_EXECUTION_STRING; "
    "else IFS= read -rd '' BASH_EXECUTION_STRING; fi || exit 126; "
    'exec </dev/null; eval -- "$BASH_EXECUTION_STRING"'
)


def is_long(command: str) -> bool:
    """Whether a command is too long to be one argument."""
    return len(command.encode(errors="replace")) > _MAX_ARGUMENT_BYTES


def require_reviewable(command: str) -> None:
    """Raise ToolError for a long command that the policy could not review in good time."""
    if (size := len(command.encode(errors="replace"))) > _MAX_COMMAND_BYTES:
        raise ToolError(
            f"Not run: `command` has {size} bytes, and the limit is {_MAX_COMMAND_BYTES}. "
            "Split it into several calls."
        )
    if is_long(command) and _is_too_complex(command):
        raise ToolError(
            "Not run: `command` has too much shell syntax to review. Put the script in a file, "
            "with `write` or a quoted here-document (<<'END'), and run the file."
        )


def _is_too_complex(command: str) -> bool:
    _, root = syntax_tree(command)
    if root.descendant_count > _MAX_SYNTAX_NODES:
        return True
    level = [root]
    for _ in range(_MAX_SYNTAX_DEPTH):
        level = [child for node in level for child in node.named_children]
    return bool(level)


def bash_invocation(bash: str, command: str) -> tuple[list[str], bytes]:
    """The arguments that make `bash` run `command`, and the input that they need."""
    source = os.fsencode(command)
    if len(source) <= _MAX_ARGUMENT_BYTES:
        return [bash, "-c", command, "bash"], b""
    return [bash, "-c", _LOADER.format(size=len(source)), "bash"], source + b"\0"
