"""`soba completion`: the shell's completion script, and reading the requests that it makes."""

import os
import shlex
from contextlib import suppress

from soba.cli.arguments import CommandParser, split_command


def main(arguments: list[str]) -> int:
    """Print the completion script for a shell, and return the exit code."""
    import argcomplete

    parser = CommandParser(
        prog="soba completion",
        description="Print the script that turns on completion. In your shell's start-up file:\n"
        '  eval "$(soba completion bash)"     # or zsh, after compinit\n'
        "  soba completion fish | source",
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    print(argcomplete.shellcode(["soba"], shell=parser.parse_args(arguments).shell))
    return 0


def command_being_completed() -> str | None:
    """Return the subcommand on the line that a shell is completing, if there is one.

    It is removed from COMP_LINE, so that the subcommand's parser sees only the rest.
    """
    line = os.environ.get("COMP_LINE", "")[: int(os.environ.get("COMP_POINT", 0))]
    whole, _, partial = line.rpartition(" ")
    with suppress(ValueError):
        command, rest = split_command(shlex.split(whole)[1:])
        line = f"{shlex.join(['soba', *rest])} {partial}"
        os.environ.update(COMP_LINE=line, COMP_POINT=str(len(line)))
        return command
    return None
