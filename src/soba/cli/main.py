"""The `soba` command: finds the subcommand, imports only that, and turns errors into exit codes."""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Callable

from soba.cli.arguments import split_command
from soba.core.errors import ConfigError, SessionError, SobaError
from soba.core.text import strip_control_characters


def main(arguments: list[str] | None = None) -> int:
    """Run the `soba` command, by default with the process's arguments, and return the exit code."""
    return run_entry_point(_dispatch, sys.argv[1:] if arguments is None else arguments)


def _dispatch(arguments: list[str]) -> int:
    command, rest = split_command(arguments)
    if "_ARGCOMPLETE" in os.environ:
        from soba.cli.completion import command_being_completed

        command, rest = command_being_completed(), []
    module = importlib.import_module(f"soba.cli.{command or 'run'}")
    code: int = module.main(rest)
    return code


def run_entry_point(command: Callable[[list[str]], int], arguments: list[str]) -> int:
    """Run `command` as the entry point, turning its errors into messages and exit codes."""
    # Start-up makes many objects and no garbage, so the default of 700 collects for nothing.
    gc.set_threshold(50_000)
    # Freezing skips the equally useless collection that Python makes as it exits.
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        code = command(arguments)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        return _report_error(error, debug="--debug" in arguments)


def _report_error(error: Exception, debug: bool) -> int:
    if debug:
        import traceback

        # The chained causes are left out: they are libraries' errors, with no keys masked.
        traceback.print_exception(error, chain=False)
    if isinstance(error, OSError):
        # What is still buffered would fail again, noisily, as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if isinstance(error, BrokenPipeError):
        return 1
    if isinstance(error, SobaError):
        message = str(error)
    elif isinstance(error, OSError):
        message = f"{error.filename or 'Cannot write the output'}: {error.strerror or error}."
    else:
        message = f"Soba has a fault: {error!r}. Run with --debug to see where."
    print(f"soba: {strip_control_characters(message)}", file=sys.stderr)
    return 2 if isinstance(error, ConfigError | SessionError) else 1
