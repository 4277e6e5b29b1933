"""The argument parser, the flags that commands share, and loading the configuration from them."""

import argparse
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, get_args

from soba.config.loader import Config, load
from soba.config.presets import LOCAL_SERVERS, PRESET_IDS
from soba.config.providers import AUTOMATIC_VENDORS, EMBEDDED, OLLAMA, all_providers
from soba.config.runtime_registry import ACP_PRESETS, RUNTIMES
from soba.config.setting_names import OPTIONS, REASONING_WORDS, assign, parse_setting
from soba.config.settings import Mode, Settings
from soba.config.validation import validate_settings
from soba.core.builtin_tools import BUILTIN_TOOLS
from soba.core.errors import ConfigError

COMMANDS = {
    "config": "show and change settings",
    "provider": "list, add, choose and remove providers",
    "models": "list models, with their limits and prices",
    "login": "save a provider's key",
    "logout": "forget a saved key",
    "sessions": "list, show, export and delete sessions",
    "runs": "list past runs, and show what one did or changed",
    "undo": "put back what the last run changed",
    "route": "explain which runtime a request would get",
    "hub": "serve a hub, through which apps reach their users' machines",
    "mcp": "add, list and remove MCP servers",
    "acp": "serve an editor over the Agent Client Protocol",
    "update": "update Soba from the git URL that it came from",
    "completion": "print the completion script for bash, zsh or fish",
    "doctor": "say which sandbox is in force, or try the model with --live",
}
"""Each subcommand's summary. A subcommand is the `main` of the module that has its name."""

_FLAG_COMPLETIONS = {
    "permissions": get_args(Mode),
    "builtin_tools": BUILTIN_TOOLS,
    "reasoning": REASONING_WORDS,
    "provider": (*AUTOMATIC_VENDORS, OLLAMA, EMBEDDED, *sorted(PRESET_IDS)),
    "runtime": (*RUNTIMES, *ACP_PRESETS, OLLAMA, *LOCAL_SERVERS),
    "runtimes": (*RUNTIMES, *ACP_PRESETS, OLLAMA, *LOCAL_SERVERS),
    "accept": ("local", "subscription", "own-key"),
    "lang": get_args(Settings.__annotations__["lang"]),
    "theme": get_args(Settings.__annotations__["theme"]),
}

_FLAGS_WITH_VALUES = {
    *(
        "--config",
        "--workspace",
        "--add-dir",
        "--allow-host",
        "--image",
        "--check",
        "--accept",
        "--runtimes",
        "--system-prompt",
        "--append-system-prompt",
        "--builtin-tools",
        "--output-schema",
        "--rewind",
        "--worktree",
        "-s",
        "--session",
    ),
    *(flag for option in OPTIONS if option.const is None for flag in option.flags),
}
_STRAY_WORDS = re.compile(r"unrecognized arguments: [^-]|argument [^-]\w*: invalid choice")


def split_command(arguments: list[str]) -> tuple[str | None, list[str]]:
    """Return the subcommand, or None if there is none, and the other arguments.

    Only the first word that is neither a flag nor a flag's value can be a subcommand.
    """
    if arguments == ["--check", "update"]:  # that subcommand's own --check takes no value
        return "update", ["--check"]
    is_value = False
    for position, argument in enumerate(arguments):
        if is_value:
            is_value = False
        elif argument in COMMANDS:
            # No subcommand prints colours, and an alias may give this flag to them all.
            before = [word for word in arguments[:position] if word != "--no-color"]
            return argument, before + arguments[position + 1 :]
        elif argument == "--" or not argument.startswith("-"):
            break
        else:
            is_value = argument in _FLAGS_WITH_VALUES
    return None, arguments


class CommandParser(argparse.ArgumentParser):
    """An argument parser that adds `--debug` and shell completion, and raises ConfigError.

    Flags cannot be abbreviated, or each new one would break somebody's script.
    """

    def __init__(self, **keywords: Any) -> None:
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **keywords
        )
        self.add_argument("--debug", action="store_true", help="show the traceback of an error")

    def parse_args(self, *arguments: Any, **keywords: Any) -> Any:
        """Parse the arguments, unless a shell is asking for completions."""
        self._answer_completion_request()
        return super().parse_args(*arguments, **keywords)

    def parse_intermixed_args(self, *arguments: Any, **keywords: Any) -> Any:
        """Parse flags and positionals in any order, unless a shell is asking for completions."""
        self._answer_completion_request()
        return super().parse_intermixed_args(*arguments, **keywords)

    def _answer_completion_request(self) -> None:
        """If a shell is asking for completions, give them and exit."""
        if "_ARGCOMPLETE" in os.environ:
            import argcomplete

            argcomplete.autocomplete(self, always_complete_options=False)

    def error(self, message: str) -> NoReturn:
        """Raise a usage error as ConfigError, with advice, and with possible keys masked."""
        if message.startswith("unrecognized"):  # a mistyped flag's value may be a key
            message = re.sub(r"(?<=[= ])(?!--?[a-z])\S{20,}", "…", message)
        advice = f"See: {self.prog} --help"
        if self.prog.startswith("soba ") and _STRAY_WORDS.match(message):
            advice = f"For a task, write: soba -- {self.prog.removeprefix('soba ')} … {advice}"
        raise ConfigError(f"{message[0].upper()}{message[1:]}. {advice}")


def count_or_all(text: str) -> int:
    """Parse the number of items to list, where 0 means all.

    argparse shows this function's name in its error message.
    """
    if (value := int(text)) < 0:
        raise ValueError(text)
    return value


def split_list(text: str) -> list[str]:
    """Parse a flag's list, whose items are separated by commas or spaces."""
    return text.replace(",", " ").split()


def complete_with(action: argparse.Action, words: Iterable[str]) -> None:
    """Have a shell complete an argument with `words`. Other values are still accepted."""
    vars(action)["completer"] = lambda **_: words


def complete_with_providers(action: argparse.Action, more: Iterable[str] = ()) -> None:
    """Have a shell complete an argument with the providers' ids, and with `more`."""
    vars(action)["completer"] = lambda **_: [*all_providers(load().settings.registry), *more]


def _flag_adder(group: argparse._ActionsContainer, hidden: bool) -> Callable[..., object]:
    def add(*flags: str, help: str, **keywords: Any) -> None:
        shown = not hidden or "_ARGCOMPLETE" in os.environ
        action = group.add_argument(*flags, help=help if shown else argparse.SUPPRESS, **keywords)
        if action.dest in _FLAG_COMPLETIONS:
            complete_with(action, _FLAG_COMPLETIONS[action.dest])

    return add


def add_setting_flags(parser: argparse.ArgumentParser, *, hidden: bool = False) -> None:
    """Add the flags that `load_config` reads. `hidden` leaves them out of the help."""
    add = _flag_adder(parser.add_argument_group("settings"), hidden)
    add("--workspace", metavar="DIR", default=".", help="the folder to work in")
    add("--config", metavar="FILE", help="a configuration file over your own")
    for option in OPTIONS:
        if option.const is not None:
            add(
                *option.flags,
                dest=option.key,
                action="store_const",
                const="false",
                help=option.help,
            )
        elif option.flags:
            add(*option.flags, dest=option.key, metavar=option.value, help=option.help)
    add(
        "--allow-host",
        metavar="HOST",
        action="append",
        help="let sandboxed commands reach a host, or localhost:PORT",
    )


def load_config(parsed: argparse.Namespace) -> Config:
    """Load the configuration, with the parsed setting flags as its top layer."""
    overrides: dict[str, Any] = {}
    for option in OPTIONS:
        if (text := getattr(parsed, option.key, None)) is not None:
            one: dict[str, Any] = {}
            assign(one, option.key, parse_setting(option.key, text))
            overrides |= validate_settings(
                one, next(f for f in option.flags if f.startswith("--"))
            )[0]
    if hosts := getattr(parsed, "allow_host", None):
        overrides |= validate_settings({"network": {"allow": hosts}}, "--allow-host")[0]
    return load(parsed.workspace, parsed.config, overrides)


def add_run_flags(parser: argparse.ArgumentParser, *, hidden: bool = False) -> None:
    """Add the flags of a run that are not settings."""
    add = _flag_adder(parser, hidden)
    add_session_flag = add if hidden else parser.add_mutually_exclusive_group().add_argument
    add_session_flag(
        "-c", "--continue", dest="latest", action="store_true", help="resume the last session"
    )
    add_session_flag("-s", "--session", metavar="ID", help="resume a session")
    add_session_flag("-r", "--resume", action="store_true", help="pick a session to resume")
    add_session_flag("--no-session", action="store_true", help="do not save the session")
    add(
        "--add-dir", metavar="DIR", action="append", default=[], help="open another folder to tools"
    )
    add("--fork", action="store_true", help="with -c, -s or -r: continue in a copy of the session")
    add(
        "--rewind",
        metavar="N",
        type=int,
        help="with -c, -s or -r: first go back N prompts, files included",
    )
    add("--plan", action="store_true", help="investigate read-only, and propose a plan")
    add("--worktree", metavar="NAME", help="work in a git worktree and branch of this name")
    add("-p", "--print", action="store_true", help="print the answer, and never open the interface")
    add("-i", "--interactive", action="store_true", help="open the interface, even with a task")
    add("--image", metavar="FILE", action="append", default=[], help="attach an image to the task")
    add("--check", metavar="COMMAND", help="verify the work with a command, and retry if it fails")
    add(
        "--accept",
        metavar="CLASSES",
        type=split_list,
        action="extend",
        help="who may pay, best first: of local, subscription, own-key",
    )
    add(
        "--runtimes",
        metavar="IDS",
        type=split_list,
        action="extend",
        help="the runtimes that may serve, best first",
    )
    add(
        "--handoff",
        action="store_true",
        help="move to the next runtime at a plan's limit, or if one cannot pass --check",
    )
    add("--system-prompt", metavar="TEXT", help="use this in place of the coding prompt")
    add("--append-system-prompt", metavar="TEXT", help="add this to the system prompt")
    add(
        "--builtin-tools",
        metavar="NAMES",
        type=split_list,
        action="extend",
        help="offer only these of Soba's tools, such as read,write; '' for none",
    )
    add("--output-schema", metavar="FILE", help="print only JSON that meets this JSON Schema")
    add("--no-log", action="store_true", help="keep no record of the run")
    add("--json", action="store_true", help="print JSON")
    add("--no-stream", action="store_true", help="ask the provider for whole replies")
    add("--no-color", action="store_true", help="print no colours")
