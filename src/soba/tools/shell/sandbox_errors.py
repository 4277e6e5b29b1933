"""Telling when the sandbox is the likely reason that a command failed, and explaining it.

An exit code of 0 proves little, as `| tail`, `|| true` and `; echo done` give it to any failure.
An error message proves little too, as `cat` and `grep` print those that they find in files.
"""

import os
import re
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from soba.policy.check_commands import is_search, only_looks
from soba.policy.command_rules import possible_commands
from soba.policy.shell_parser import Words
from soba.policy.shell_structure import SimpleCommand, all_pipelines, line_ending, simple_commands
from soba.sandbox.backend import Sandbox
from soba.sandbox.profile import SandboxProfile

# These count even if the program succeeded, as git does after it has done half of its work.
_CERTAIN_ERRORS = re.compile(
    r"Read-only file system|Network is unreachable|Could not resolve host"
    r"|Temporary failure in name resolution|Failed to establish a new connection"
    r"|could not write config file|unable to unlink|PermissionError: \[Errno 13\]"
)
# The last row has what package managers end with, after `tail` has cut the cause.
_LIKELY_ERRORS = re.compile(
    r"(?im)permission denied|operation not permitted|resource busy|cross-device link"
    r"|connection refused|(could not|couldn't|failed to|unable to|cannot) (connect|resolve)"
    r"|name or service not known|nodename nor servname|dns error|out of pty devices"
    r"|\b(EROFS|EACCES|EPERM|EAI_AGAIN|ENOTFOUND|ENETUNREACH|ECONNREFUSED)\b|^bwrap: "
    r"|from versions: none|^npm (ERR!|error) network|failed to (fetch|download)|dial tcp"
)
# One of these is in every message above. Looking for them is far quicker than either pattern.
_CLUES = (
    *("read-only", "network", "resol", "connect", "config file", "unlink", "permi", "busy"),
    *("cross-device", "not known", "servname", "dns error", "pty dev", "erofs", "eacces", "eperm"),
    *("eai_again", "enotfound", "enetunreach", "econnrefused", "bwrap: ", "versions: none"),
    *("failed to", "dial tcp", "no such file"),
)
_NETWORK_CLIENTS = ("curl", "wget", "nc", "ping", "ssh", "scp")
_DOWNLOAD = re.compile(
    r"(?:(?:python[\d.]* -m |uv )?pip[\d.]*|uv|poetry|p?npm|yarn|bun|cargo|gem|bundle|apt(?:-get)?)"
    r" (?:-\S+ )*(?:install|i|ci|add|download|fetch|sync|lock|update)(?: |$)"
    r"|git (?:clone|fetch|pull|push|ls-remote)\b|go (?:get|install|mod download|mod tidy)\b"
)
_MAY_USE_NETWORK = re.compile(
    rf"\b(?:{'|'.join(_NETWORK_CLIENTS)}|pip[\d.]*|uv|poetry|p?npm|yarn|bun|cargo|gem|bundle|apt"
    r"|clone|fetch|pull|push|ls-remote|go)\b"
)
_NEEDS_NO_NETWORK = re.compile(r"--version|--help|-V|-h|--offline|--no-index|file:.*")
_FAILURE = re.compile(r"(?im)^(?:npm )?(?:error|err!|fatal|E:)")
_SHELLS = ("sh", "bash", "eval")
_SHELL_PREFIX = r"(?:ba)?sh: (?:eval: )?(?:line )?\d+: "
_SEARCH_PREFIX = re.compile(r"[^\s:]*[./][^\s:]*?(?::\d+:|-\d+-|:(?! ))")
_PRINTS_DIFF = re.compile(r"(?:git (?:diff|show|log)|diff)(?: |$)")
_LINE_NUMBER = re.compile(r"\s*\d+[:\t-]")
_USE_THE_PROXY = (
    "To reach a host, make the program use that proxy, which asks the user if it must. For a "
    "service on the machine, the user can pass `--allow-host localhost:PORT`. If the task needs "
    "anything else, run it again with `escalate`."
)
_NOT_EXECUTABLE = 126
_MAX_FILES = 16
_MAX_FILE_BYTES = 1 << 20
_FILE_CLOCK_LAG_SECONDS = 0.01


class CommandOutcome(Struct, frozen=True, kw_only=True):
    """What is known about a command that has ended."""

    command: str
    output: str
    """The two ends of its output."""
    code: int | None
    """None if it timed out."""
    final_stages_known: bool
    """Whether `code` accounts for every stage of the pipeline that ends the command."""
    started: float
    """When it started, by `time.time`."""
    used_proxy: bool = False
    """Whether it connected to Soba's proxy, which reports its own refusals and failures."""
    has_server: bool = False
    """Whether something may listen on its localhost: a background command, or a listed port."""


def sandbox_hint(sandbox: Sandbox, *, has_proxy: bool) -> str:
    """Explain the sandbox's limits to the model, after a failure that they may have caused."""
    read_only = sandbox.profile.writable == (sandbox.profile.temp,)
    installed = sandbox.profile.installed if sandbox.backend.can_protect_subpaths else ()
    if has_proxy and not read_only:
        network, more = "has no network but $HTTPS_PROXY", _USE_THE_PROXY
    else:
        network, more = "has no network", "If the task needs more, run it again with `escalate`."
    return " ".join(
        [
            f"The sandbox may have caused a failure: it {network}, hides credentials, and",
            "in read-only mode allows writes only to $TMPDIR."
            if read_only
            else "allows writes only to the workspace (not git's config or hooks) and $TMPDIR.",
            *sandbox.backend.limits,
            *(f"Soba runs from {path}, so that is read-only." for path in installed),
            *([] if read_only else [more]),
        ]
    )


def sandbox_is_likely_cause(outcome: CommandOutcome, profile: SandboxProfile) -> bool:
    """Guess from a command's text, output and exit code whether the sandbox made it fail."""
    if outcome.code == 128 + signal.SIGSYS:
        return True
    lines = _suspect_lines(outcome.output, profile)
    if not (lines or _MAY_USE_NETWORK.search(outcome.command)):
        return False

    commands = simple_commands(outcome.command)
    lines = _without_quotations(lines, commands, outcome, profile)
    if any(map(_CERTAIN_ERRORS.search, lines)):
        return True
    if outcome.code == _NOT_EXECUTABLE:
        return False
    if any(_is_own_error(line, commands) for line in lines):
        return True
    if outcome.code == 0 and not _may_hide_failure(commands, outcome):
        return False
    return bool(lines) or (not outcome.used_proxy and _needed_network(commands, outcome))


def _suspect_lines(output: str, profile: SandboxProfile) -> list[str]:
    """The lines that have an error which the sandbox can cause."""
    lowered = output.lower()
    if not (clues := [clue for clue in _CLUES if clue in lowered]):
        return []
    return [
        line
        for line in dict.fromkeys(output.splitlines())
        if any(clue in line.lower() for clue in clues)
        and (
            _CERTAIN_ERRORS.search(line)
            or _LIKELY_ERRORS.search(line)
            or _misses_hidden_file(line, profile)
        )
    ]


def _misses_hidden_file(line: str, profile: SandboxProfile) -> bool:
    """Whether a line calls a file missing that exists outside the sandbox."""
    if "No such file" not in line:
        return False
    hidden = ("/tmp/", "/run/", *(f"{path}/" for path in profile.hidden))
    names = re.findall(r"(?<![\w.])/[^\s'\":]+", line.replace(str(profile.folder), "."))
    return any(name.startswith(hidden) and os.path.exists(name) for name in names)


def _without_quotations(
    lines: list[str],
    commands: list[SimpleCommand],
    outcome: CommandOutcome,
    profile: SandboxProfile,
) -> list[str]:
    """Drop the lines that were copied from a file, or say that a program is not executable."""
    programs = {command.words[0] for command in commands}
    if commands and all(only_looks(command.words) for command in commands):
        lines = [line for line in lines if _is_own_error(line, commands)]
    if any(is_search(command.words) for command in commands):
        lines = [line for line in lines if not _SEARCH_PREFIX.match(line)]
    if any(_PRINTS_DIFF.match(_join(command.words)) for command in commands):
        lines = [line for line in lines if not line.startswith((" ", "+", "-", "@@"))]
    files = list(_older_files(commands, outcome.started, profile)) if lines else []

    def is_quoted(line: str) -> bool:
        denied = re.fullmatch(rf"{_SHELL_PREFIX}(\S+): Permission denied", line)
        if denied and os.path.basename(denied[1]) in programs:
            return True
        text = _LINE_NUMBER.sub("", line, count=1) if _LINE_NUMBER.match(line) else line
        return any(text.strip() in content for content in files)

    return [line for line in lines if not is_quoted(line)]


def _older_files(
    commands: list[SimpleCommand], started: float, profile: SandboxProfile
) -> Iterator[str]:
    """Yield the text of the workspace's files that a command names, and did not write."""
    folder, paths = str(profile.folder), []
    for program, *arguments in (command.words for command in commands):
        if program == "cd" and arguments and arguments[-1]:
            folder = os.path.join(folder, arguments[-1])
        else:
            paths += [os.path.join(folder, word) for word in arguments if word]
    for path in map(os.path.realpath, [*filter(os.path.isfile, paths[:1000])][:_MAX_FILES]):
        if not path.startswith(f"{profile.folder}/") or profile.access(path) == "none":
            continue
        with suppress(OSError), open(os.open(path, os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_mtime < started - _FILE_CLOCK_LAG_SECONDS:
                for offset in {0, max(0, status.st_size - _MAX_FILE_BYTES)}:
                    yield os.pread(file.fileno(), _MAX_FILE_BYTES, offset).decode(errors="replace")


def _is_own_error(line: str, commands: list[SimpleCommand]) -> bool:
    """Whether a line is an error from the shell, or from one of the programs that only look."""
    name = os.path.basename(line.partition(": ")[0])
    if name in ("fatal", "error"):
        name = "git"
    return bool(re.match(_SHELL_PREFIX, line)) or any(
        command.words[0] == name and only_looks(command.words) for command in commands
    )


def _may_hide_failure(commands: list[SimpleCommand], outcome: CommandOutcome) -> bool:
    """Whether a program can have failed, although the whole line exited with 0."""
    for command in commands:
        if not (command.decides_exit_code or only_looks(command.words)):
            return True
        if command.words[0] in _SHELLS and re.search(r"[|;\n]", _join(command.words)):
            return True
    pipelines = Counter(all_pipelines(outcome.command))
    if outcome.final_stages_known:
        pipelines -= Counter(line_ending(outcome.command).pipelines)
    return not all(only_looks(words) for stages in pipelines for words in stages[:-1])


def _needed_network(commands: list[SimpleCommand], outcome: CommandOutcome) -> bool:
    """Whether a command that may have failed ran a program that needs the network."""
    failed = outcome.code != 0
    has_own_server = outcome.has_server or any(command.in_background for command in commands)
    # With all of its output in view, a download that the sandbox stopped would have said so.
    cause_may_be_cut = re.search(r"\||>(?!&)", outcome.command) and (
        failed or _FAILURE.search(outcome.output)
    )
    for words in possible_commands(outcome.command):
        if not words or any(word and _NEEDS_NO_NETWORK.fullmatch(word) for word in words):
            continue
        if words[0] in _NETWORK_CLIENTS and len(words) > 1 and (failed or not has_own_server):
            return True
        if cause_may_be_cut and _DOWNLOAD.match(_join(words)):
            return True
    return False


def _join(words: Words) -> str:
    return " ".join(word or "?" for word in words)
