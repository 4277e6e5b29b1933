"""Matching a command line against the user's rules. The sandbox is the real boundary."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct

from soba.config.settings import Settings
from soba.core.errors import ConfigError
from soba.policy.command_prefixes import significant_commands, suggest_prefix
from soba.policy.git_commands import discards_work, without_git_options
from soba.policy.git_history_removal import removes_history
from soba.policy.shell_parser import ParsedCommandLine, Words, parse

# Programs that run a command which is given among their arguments.
_WRAPPERS = (
    *("builtin", "busybox", "command", "coproc", "doas", "env", "exec", "find", "flock", "ionice"),
    *("nice", "nohup", "setsid", "stdbuf", "sudo", "time", "timeout", "watch", "xargs"),
)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_STDIN_PATHS = ("/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")
# Bash takes these with one dash too, so they must not be read as clusters of letters.
_LONG_OPTIONS = (
    *("debug", "debugger", "help", "init-file", "login", "noediting", "noprofile", "norc"),
    *("posix", "rcfile", "restricted", "verbose", "version"),
)
_MAX_WRAPPER_WORDS = 32
_MAX_NESTED_SCRIPTS = 32


class CommandRuleFindings(Struct, frozen=True):
    """What the rules find in one command line. The policy weighs it by the mode."""

    denied_by: str | None
    """The `denyCommands` entry that the line certainly matches."""
    doubts: list[str]
    """Why the line may match a `denyCommands` entry, as sentences for a person."""
    risks: list[str]
    """How the line could destroy work that undo cannot restore."""
    allowed: bool
    """Whether every command in the line is covered by `allowCommands`."""
    allowed_in_sandbox: bool = False
    """Whether the line is covered once the prefixes that hold only in the sandbox count too."""
    prefix: str = ""
    """A prefix to offer for the first command that is not covered, if one could cover it."""


class CommandRules:
    """The user's rules that allow and deny commands, and the checks for destructive commands."""

    def __init__(self, settings: Settings, folder: Path, *, sandbox_only: bool = False) -> None:
        self.sandbox_only = sandbox_only
        """Whether commands are barred from leaving the sandbox, even with approval."""
        self._folder = folder
        self._allowed = _parse_rules("allowCommands", settings.allow_commands)
        self._denied = _parse_rules("denyCommands", settings.deny_commands)
        self._sandboxed = _parse_rules("allowSandboxedCommands", settings.allow_sandboxed_commands)

    def allow_in_sandbox(self, prefix: str) -> None:
        """Allow the sandboxed commands that start with `prefix`, from now on."""
        self._sandboxed.append(tuple(shlex.split(prefix)))

    @property
    def has_deny_rules(self) -> bool:
        """Whether `denyCommands` has any entry."""
        return bool(self._denied)

    def review(self, command: str) -> CommandRuleFindings:
        """Check every command that a line may run."""
        parsed = parse(command)
        expanded = _expand_nested_commands(parsed)
        doubts = [] if expanded.understood else ["Soba cannot tell which commands this would run."]
        for rule in self._denied:
            matches = {
                _starts_with(words, _with_program_basename(rule)) for words in expanded.commands
            }
            if True in matches:
                return CommandRuleFindings(shlex.join(rule), doubts, [], allowed=False)
            if None in matches:
                doubts.append(f"It may run `{shlex.join(rule)}`, which denyCommands forbids.")
        covered = all(_matches_any_rule(words, self._allowed) for words in parsed.commands)
        allowed = parsed.plain and covered and bool(parsed.commands)
        risks = list(self._risks(expanded))
        return CommandRuleFindings(None, doubts, risks, allowed, *self._review_prefixes(parsed))

    def _review_prefixes(self, line: ParsedCommandLine) -> tuple[bool, str]:
        """Whether the sandbox's prefixes cover the line, and if not, the one to offer."""
        if not (line.plain and line.understood):
            return False, ""
        # A line of nothing but `echo` and the like goes with no other command, so it needs a rule.
        commands = list(significant_commands(line, self._folder)) or line.commands
        rules = [*self._sandboxed, *self._allowed]
        if missing := [words for words in commands if not _matches_any_rule(words, rules)]:
            prefixes = list(map(suggest_prefix, missing))
            return False, prefixes[0] if all(prefixes) else ""
        if any(_matches_any_rule(words, self._sandboxed) for words in commands):
            return True, ""
        # `allowCommands` alone covers no filter, so `npm test | tail` still has a prefix to offer.
        return False, suggest_prefix(commands[0]) if commands else ""

    def _risks(self, line: ParsedCommandLine) -> Iterator[str]:
        checks: dict[str, Callable[[Words, Path], bool]] = {
            "This git command can discard work.": discards_work,
            "This can remove git's history, which undo cannot bring back.": partial(
                removes_history, unknown=line.unknown
            ),
        }
        for warning, is_risky in checks.items():
            # Allowing `git` is not meant to allow `git reset --hard`; naming that command is.
            explicit = [rule for rule in self._allowed if is_risky(rule, self._folder)]
            risky = (words for words in line.commands if is_risky(words, self._folder))
            if any(not _matches_any_rule(words, explicit) for words in risky):
                yield warning


def possible_commands(command: str) -> list[Words]:
    """List every command that a line may run, including those in wrappers and nested shells."""
    return list(_expand_nested_commands(parse(command)).commands)


def program_names(command: str) -> set[str]:
    """The program names that a command line may look up on PATH."""
    return {words[0] for words in possible_commands(command) if words and words[0]}


def _parse_rules(key: str, rules: Sequence[str]) -> list[tuple[str, ...]]:
    prefixes = []
    for rule in rules:
        try:
            # A rule that was copied from a web page can have no-break spaces.
            prefixes.append(tuple(shlex.split(rule.replace("\xa0", " "))))
        except ValueError as error:
            raise ConfigError(f"`{key}` has `{rule}`, which is not a command: {error}.") from None
    return prefixes


def _matches_any_rule(words: Words, rules: Sequence[Words]) -> bool:
    return any(words[: len(rule)] == rule for rule in rules)


def _starts_with(words: Words, rule: Words) -> bool | None:
    """Whether a command starts with `rule`, or None if that depends on an unknown word."""
    for word, wanted in zip(words, rule, strict=False):
        if word != wanted:
            return None if word is None else False
    return len(words) >= len(rule)


def _with_program_basename(words: Words) -> Words:
    return (words[0].rpartition("/")[2], *words[1:]) if words and words[0] else words


def _expand_nested_commands(parsed: ParsedCommandLine) -> ParsedCommandLine:
    """Add the commands that a line may run through wrappers, `eval` and nested shells.

    The result may list too many, so it is safe for denying a line but never for allowing one.
    """
    commands, unknown, understood = [], list(parsed.unknown), parsed.understood
    pending, scripts = list(parsed.commands), 0
    while pending:
        for words in _unwrap(pending.pop()):
            commands += [words, without_git_options(words)]
            script = _inline_script(words)
            if not script:
                continue
            scripts += 1
            if None in script or scripts > _MAX_NESTED_SCRIPTS:
                commands.append((None,))
            else:
                inner = parse(" ".join(filter(None, script)))
                pending += inner.commands
                unknown += inner.unknown
                understood &= inner.understood
    return ParsedCommandLine(commands, unknown, understood, parsed.plain)


def _unwrap(words: Words) -> Iterator[Words]:
    """Yield the command and, for a wrapper such as `sudo`, every suffix of its words.

    Trying every suffix avoids having to know each wrapper's options.
    """
    yield (words := _with_program_basename(words))
    if words and words[0] in _WRAPPERS and words[:2] != ("command", "-v"):
        starts = range(1, min(len(words), _MAX_WRAPPER_WORDS))
        yield from (
            _with_program_basename(words[start:]) for start in starts if words[start] or start == 1
        )


def _inline_script(words: Words) -> Words:
    """The words that `eval` or a shell would run as a script. `(None,)` is an unknown script."""
    if words[:1] == ("eval",):
        return words[1:]
    if words[:1] in (("source",), (".",)) and any(word in _STDIN_PATHS for word in words[1:3]):
        return (None,)
    if words and words[0] in _SHELLS:
        for index, word in enumerate(words):
            if word and re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word) and not _is_long_option(word):
                return _first_operand(words[index:])
        if _runs_stdin(words[1:]):
            return (None,)
    return ()


def _runs_stdin(arguments: Words) -> bool:
    """Whether a shell with these arguments runs a script from its standard input."""
    rest, unknown = iter(arguments), False
    for word in rest:
        if word is None:  # a script, an option or nothing at all
            unknown = True
        elif not word.startswith(("-", "+")):
            return word in _STDIN_PATHS
        elif _is_long_option(word):
            if word.lstrip("-") in ("help", "version"):
                return False
        elif re.match(r"-[a-zA-Z]*n", word):
            return False
        elif re.match(r"-[a-zA-Z]*s", word):
            return True
        if word and _takes_value(word):
            next(rest, None)
    return not unknown


def _first_operand(arguments: Words) -> Words:
    """Find the first argument that is not an option, as more options may follow a shell's `-c`."""
    rest = iter(arguments)
    for word in rest:
        if word in ("-", "--"):
            return tuple(rest)[:1]
        if word is None or not re.fullmatch(r"[-+][a-zA-Z]+", word):
            return (word,)
        if _takes_value(word):
            next(rest, None)
    return ()


def _is_long_option(option: str) -> bool:
    return option.startswith("-") and option.lstrip("-") in _LONG_OPTIONS


def _takes_value(option: str) -> bool:
    if _is_long_option(option):
        return option.lstrip("-") in ("rcfile", "init-file")
    return bool(re.match(r"[-+][a-zA-Z]*[oO]", option))
