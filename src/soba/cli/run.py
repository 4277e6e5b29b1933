"""`soba ["task"]`: the default command, which runs a task or opens the interactive interface."""

import argparse
import os
import select
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from soba.cli.arguments import (
    COMMANDS,
    CommandParser,
    add_run_flags,
    add_setting_flags,
    complete_with,
    load_config,
)
from soba.config.loader import Config
from soba.config.validation import validate_check
from soba.config.worktree_records import find_worktree, require_same_worktree
from soba.core.command_text import CommandLineTask
from soba.core.errors import ConfigError, NothingConfigured, SessionError, StorageError
from soba.core.run_inputs import NO_INPUTS, RunInputs
from soba.core.version import __version__

MAX_PIPED_BYTES = 8 << 20
_MAX_SCHEMA_FILE_BYTES = 1 << 20
_STDIN_HINT_SECONDS = 2
_TYPO_SIMILARITY = 0.82
"""The difflib ratio of a typo: `docter` for `doctor` reaches it, `logic` for `login` does not."""


def build_parser() -> CommandParser:
    """Build the top-level parser, whose help also lists the subcommands."""
    commands = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    parser = CommandParser(
        prog="soba",
        usage='soba [flags] ["task"]\n       soba COMMAND ...',
        description="Do a task in the current folder. Piped input is added to it, or is the task.\n"
        "With no task, a terminal gets the interactive interface.",
        epilog=f"commands:\n{commands}\n\n"
        "exit codes: 0 completed, 1 failed, 2 bad usage or configuration,\n"
        "            3 stopped by a limit or a stall, 130 cancelled",
    )
    task = parser.add_argument("task", nargs="*", help="what to do")
    complete_with(task, COMMANDS)
    parser.add_argument("-v", "--version", action="version", version=f"soba {__version__}")
    add_run_flags(parser)
    add_setting_flags(parser)
    return parser


def main(arguments: list[str]) -> int:
    """Run the task or open the interface, and return the exit code.

    At a terminal with no model configured, the setup wizard runs first.
    """
    # parse_intermixed_args forgets `--` before Python 3.13.
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parsed = build_parser().parse_intermixed_args(arguments[:end])
    validate_check(parsed.check, "--check")
    config = load_config(parsed)
    words = [*parsed.task, *arguments[end + 1 :]]
    task = " ".join(words).strip()
    piped = _piped_input(has_task=bool(task))
    resuming = parsed.latest or parsed.session or parsed.resume
    if not (piped or resuming or parsed.interactive or "--" in arguments):
        if parsed.task in (["help"], ["version"]):
            build_parser().parse_args([f"--{task}"])
        _reject_mistyped_command(parsed.task)
    prompt = CommandLineTask(tuple(words), piped)
    at_terminal = os.isatty(0) and sys.stdout.isatty() and not parsed.json
    interactive = parsed.interactive or parsed.resume
    if interactive and parsed.print:
        raise ConfigError("-p does not go with the interface. Drop it, or drop -i and -r.")
    if interactive and parsed.output_schema is not None:
        raise ConfigError("--output-schema does not go with the interface. Drop one of the two.")
    parsed.run_inputs = _run_inputs(parsed.output_schema)
    only_prints = parsed.print or parsed.run_inputs.output
    interactive = interactive or (not prompt.text and at_terminal and not only_prints)
    if parsed.fork and not resuming:
        raise ConfigError("--fork copies a saved session. Add -c, -s ID or -r.")
    if parsed.rewind is not None and not resuming:
        raise ConfigError("--rewind goes back in a saved session. Add -c, -s ID or -r.")
    if parsed.rewind is not None and parsed.rewind < 1:
        raise ConfigError("--rewind takes the number of prompts to go back: 1 or more.")
    if interactive and parsed.json:
        raise ConfigError("--json does not go with the interface. Drop one of the two.")
    if not (prompt.text or interactive):
        raise ConfigError('There is no task. Give one: soba "explain this repository"')
    _create_user_file(config)
    began = _workspace_of(config, parsed.session) if parsed.session else None
    with _workspace(config, parsed.worktree, began) as workspace:
        if workspace:
            parsed.workspace = str(workspace)
            config = load_config(parsed)
        if began:  # before `--fork` saves a copy, which `-c` would then take for the latest
            require_same_worktree(config.home, began, config.workspace)
        return _run_front_end(config, prompt, parsed, interactive=interactive)


def _run_inputs(schema_file: str | None) -> RunInputs:
    """The inputs that ask for the output which `schema_file` describes. Raises ConfigError."""
    if schema_file is None:
        return NO_INPUTS
    from soba.config.files import parse_json_object
    from soba.engine.output.types import output_spec

    try:
        with open(schema_file, "rb") as file:
            data = file.read(_MAX_SCHEMA_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the schema {schema_file}: {error.strerror}.") from error
    if len(data) > _MAX_SCHEMA_FILE_BYTES:
        raise ConfigError(f"The schema {schema_file} is over {_MAX_SCHEMA_FILE_BYTES >> 20} MiB.")
    if not (schema := parse_json_object(data, schema_file)):
        raise ConfigError(f"The schema {schema_file} is empty.")
    return RunInputs(output=output_spec(schema))


def _workspace(
    config: Config, name: str | None, began: Path | None
) -> AbstractContextManager[Path | None]:
    """The folder to work in, if it is in the worktree `name` or the one a session `began` in."""
    resumed = find_worktree(config.home, began) if began else None
    if name is None and not (resumed or config.worktree):
        return nullcontext()
    from soba.cli import worktree

    if name is not None:
        return worktree.working_in(config, name, config.workspace)
    if began and resumed and resumed != config.worktree:
        return worktree.resuming_in(config, resumed, began)
    assert config.worktree
    return worktree.visiting(config.worktree)


def _workspace_of(config: Config, session_id: str) -> Path | None:
    """The folder that a saved session began in. Opening the session reports a wrong id."""
    from soba.store.session_lookup import find_session
    from soba.store.sessions import read_header

    with suppress(SessionError):
        if header := read_header(find_session(config.session_folder, session_id)):
            return Path(header.workspace)
    return None


def _run_front_end(
    config: Config, prompt: CommandLineTask, parsed: argparse.Namespace, *, interactive: bool
) -> int:
    if interactive:
        from soba.cli.interactive import run_interface as front_end
    else:
        from soba.cli.one_shot import run_once as front_end

    try:
        return front_end(config, prompt, parsed)
    except NothingConfigured:
        if parsed.json or parsed.run_inputs.output or not (os.isatty(0) and sys.stderr.isatty()):
            raise
    from soba.cli.setup_wizard import run_setup_wizard

    run_setup_wizard(config)
    return front_end(load_config(parsed), prompt, parsed)


def _reject_mistyped_command(words: list[str]) -> None:
    """Raise ConfigError if the task is almost certainly a mistyped subcommand.

    The test is strict, as a real task can be short too.
    """
    match words:
        case ["help", name] if name in COMMANDS:
            meant = [name, "--help"]
        case [word] | [word, "list" | "show"] if word.isalpha():
            import difflib

            if not (near := difflib.get_close_matches(word, COMMANDS, 1, _TYPO_SIMILARITY)):
                return
            meant = [*near, *words[1:]]
        case _:
            return
    raise ConfigError(
        f"Did you mean `soba {' '.join(meant)}`? For a task, write: soba -- {' '.join(words)}"
    )


def _piped_input(has_task: bool) -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    if has_task and not select.select([sys.stdin], [], [], _STDIN_HINT_SECONDS)[0]:
        print("Waiting for piped input. If there is none, add: < /dev/null", file=sys.stderr)
    data = sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if len(data) > MAX_PIPED_BYTES:
        raise ConfigError(
            f"The piped input is over {MAX_PIPED_BYTES >> 20} MiB. "
            "Save it in the workspace, and name the file in the task."
        )
    if b"\0" in data:
        raise ConfigError("The piped input is not UTF-8 text.")
    text = data.decode("utf-8-sig", errors="replace")
    return text if text.strip() else ""


def _create_user_file(config: Config) -> None:
    if not config.home.config_file.exists():
        from soba.config.user_file import editing_settings

        # The file is only a starting point for the user, and a run can do without it.
        with suppress(StorageError), editing_settings(config.home):
            pass
