"""The flags that commands share, and the configuration that they stand for."""

import argparse
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, get_args

from soba.config.loader import Config, load
from soba.config.providers import AGENTS, EMBEDDED, OLLAMA, VENDORS, all_providers
from soba.config.setting_names import OPTIONS, REASONING_WORDS, assign, from_text
from soba.config.settings import Mode, Settings
from soba.config.validation import validate_settings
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
    "doctor": "say which sandbox is in force, and what it cannot enforce",
}
"""Each subcommand, which is the module of that name, and its summary."""

_WORDS = {
    "permissions": get_args(Mode),
    "reasoning": REASONING_WORDS,
    "provider": (*VENDORS, OLLAMA, EMBEDDED),
    "runtime": (*AGENTS, OLLAMA),
    "lang": get_args(Settings.__annotations__["lang"]),
    "theme": get_args(Settings.__annotations__["theme"]),
}

_TAKE_A_VALUE = {
    *("--config", "--workspace", "--add-dir", "--image", "-s", "--session"),
    *(flag for option in OPTIONS if option.const is None for flag in option.flags),
}
_STRAY_WORDS = re.compile(r"unrecognized arguments: [^-]|argument [^-]\w*: invalid choice")


def split_command(arguments: list[str]) -> tuple[str | None, list[str]]:
    """The subcommand, if the first word that is not a flag's is one, and the other arguments."""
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
            is_value = argument in _TAKE_A_VALUE
    return None, arguments


class Parser(argparse.ArgumentParser):
    """Flags cannot be abbreviated, or each new one would break somebody's script."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **keywords
        )
        self.add_argument("--debug", action="store_true", help="show the traceback of an error")

    def parse_args(self, *arguments: Any, **keywords: Any) -> Any:
        self._complete()
        return super().parse_args(*arguments, **keywords)

    def parse_intermixed_args(self, *arguments: Any, **keywords: Any) -> Any:
        self._complete()
        return super().parse_intermixed_args(*arguments, **keywords)

    def _complete(self) -> None:
        """If a shell is asking for completions, give them and exit."""
        if "_ARGCOMPLETE" in os.environ:
            import argcomplete

            argcomplete.autocomplete(self, always_complete_options=False)

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):  # a mistyped flag's value may be a key
            message = re.sub(r"(?<=[= ])(?!--?[a-z])\S{20,}", "…", message)
        advice = f"See: {self.prog} --help"
        if self.prog.startswith("soba ") and _STRAY_WORDS.match(message):
            advice = f"For a task, write: soba -- {self.prog.removeprefix('soba ')} … {advice}"
        raise ConfigError(f"{message[0].upper()}{message[1:]}. {advice}")


def count_or_all(text: str) -> int:
    """How many to list, where 0 is all."""
    if (value := int(text)) < 0:
        raise ValueError(text)
    return value


def offer(action: argparse.Action, words: Iterable[str]) -> None:
    """Have a shell complete an argument with `words`, without holding it to them."""
    vars(action)["completer"] = lambda **_: words


def offer_providers(action: argparse.Action, more: Iterable[str] = ()) -> None:
    vars(action)["completer"] = lambda **_: [*all_providers(load().settings.registry), *more]


def _adder(holder: argparse._ActionsContainer, hidden: bool) -> Callable[..., object]:
    def add(*flags: str, help: str, **keywords: Any) -> None:
        shown = not hidden or "_ARGCOMPLETE" in os.environ
        action = holder.add_argument(*flags, help=help if shown else argparse.SUPPRESS, **keywords)
        if action.dest in _WORDS:
            offer(action, _WORDS[action.dest])

    return add


def add_settings(parser: argparse.ArgumentParser, *, hidden: bool = False) -> None:
    """Add the flags that `configuration` reads."""
    add = _adder(parser.add_argument_group("settings"), hidden)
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


def configuration(parsed: argparse.Namespace) -> Config:
    overrides: dict[str, Any] = {}
    for option in OPTIONS:
        if (text := getattr(parsed, option.key, None)) is not None:
            one: dict[str, Any] = {}
            assign(one, option.key, from_text(option.key, text))
            overrides |= validate_settings(
                one, next(f for f in option.flags if f.startswith("--"))
            )[0]
    return load(parsed.workspace, parsed.config, overrides)


def add_run_flags(parser: argparse.ArgumentParser, *, hidden: bool = False) -> None:
    """Add the flags of a run that are not settings."""
    add = _adder(parser, hidden)
    past = add if hidden else parser.add_mutually_exclusive_group().add_argument
    past("-c", "--continue", dest="latest", action="store_true", help="go on with the last session")
    past("-s", "--session", metavar="ID", help="go on with a session")
    past("-r", "--resume", action="store_true", help="pick a session to go on with")
    past("--no-session", action="store_true", help="do not save the session")
    add(
        "--add-dir", metavar="DIR", action="append", default=[], help="open another folder to tools"
    )
    add("-i", "--interactive", action="store_true", help="open the interface, even with a task")
    add("--image", metavar="FILE", action="append", default=[], help="attach an image to the task")
    add("--no-log", action="store_true", help="keep no record of the run")
    add("--json", action="store_true", help="print JSON")
    add("--no-stream", action="store_true", help="ask the provider for whole replies")
    add("--no-color", action="store_true", help="print no colours")
