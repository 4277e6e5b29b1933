"""Telling the commands that check a run's work from those that only look, wait or edit.

This decides what a receipt lists, and never what may run.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from soba.policy.read_only_commands import READ_ONLY_GIT_SUBCOMMANDS, READ_ONLY_PROGRAMS
from soba.policy.shell_parser import Words
from soba.policy.shell_structure import (
    Pipeline,
    SimpleCommand,
    all_pipelines,
    line_ending,
    simple_commands,
)

_LOOKING_PROGRAMS = {
    *READ_ONLY_PROGRAMS,
    *(":", "awk", "break", "column", "command", "continue", "date", "disown", "egrep", "env", "fd"),
    *("fgrep", "file", "find", "free", "hexdump", "hostname", "jobs", "jq", "kill", "less", "lsof"),
    *("md5sum", "more", "od", "pgrep", "pkill", "popd", "printenv", "ps", "pushd", "read", "rg"),
    *("sed", "seq", "set", "sha256sum", "sort", "strings", "tac", "tee", "trap", "tree", "type"),
    *("bat", "uniq", "wait", "xxd", "yes"),
}
_EDITING_PROGRAMS = {
    *("apply_patch", "chmod", "chown", "cp", "dd", "git", "install", "ln", "mkdir", "mktemp", "mv"),
    *("patch", "rm", "rmdir", "rsync", "tar", "touch", "truncate", "unzip"),
}
_PACKAGE_MANAGERS = ("apt-get", "brew", "bundle", "npm", "pip", "pip3", "pnpm", "uv", "yarn")
_SEARCH_PROGRAMS = ("grep", "egrep", "fgrep", "rg")
_CHECKER_NAME = re.compile(
    r"(?<![a-z])(?:(?:py|unit|vi|c|doc|next)?tests?|r?spec|(?:type)?check|(?:es|py)?lint|verify"
    r"|build|make|tox|nox|jest|mocha|phpunit|mypy|pyright|tsc|clippy|vet|coverage)(?![a-z])"
)
_RUNS_SUBCOMMAND = re.compile(
    r"python[\d.]*|node|(?:ba|z)?sh|p?npm|npx|yarn|bun|deno|uvx?|poetry|hatch|bundle|cargo|go"
    r"|dotnet|mvnw?|gradlew?|just|rake|mix|swift|zig|bazel|cmake"
)
_PASSES_STAGE_CODES_ON = re.compile(
    r"-[a-zA-Z]*o\s+pipefail\b|(?:\bexit|\btest|\[)\s+\"?\$\{?PIPESTATUS"
)
_STOPS_AT_FAILURE = re.compile(r"\bset\s+-(?:[a-zA-Z]*e|o\s+errexit)|\bexit\s+[\"$1-9]")


def is_check(line: str, *, changed_files: bool) -> bool:
    """Whether a command line that has ended counts as a check.

    One that `changed_files` counts only if it seems to have checked after it edited: it ends in a
    known test or build command, or in a program that follows a plain edit. A script that
    changed files by itself is more likely to be the edit than its check.
    """
    commands = [command for command in simple_commands(line) if not command.in_background]
    checks = [index for index, command in enumerate(commands) if _checks(command)]
    if not (checks and changed_files):
        return bool(checks)
    edits = [index for index, command in enumerate(commands) if _edits(command)]
    if edits:
        return edits[-1] < checks[-1]
    last = commands[checks[-1]].words
    return _is_assertion(last) or _is_known_checker(last)


def pipe_may_hide_failure(line: str, *, final_stages_known: bool = False) -> bool:
    """Whether a line can exit with 0 although a check failed, because a pipe follows the check.

    In the pipeline that ends the line, any program may be the check. Earlier in the line only a
    known test or build command is taken for one, as `pip install x | tail; pytest` hides nothing.
    """
    if "|" not in line or _PASSES_STAGE_CODES_ON.search(line):
        return False
    ending = line_ending(line)
    final = ending.pipelines + ending.nested
    if not final_stages_known and any(
        _is_assertion(words) or not only_looks(words) for words in _piped_stages(final)
    ):
        return True
    earlier = Counter(all_pipelines(line)) - Counter(ending.pipelines)
    return any(
        _is_known_checker(words) and not only_looks(words) for words in _piped_stages(earlier)
    )


def later_command_may_hide_failure(line: str) -> bool:
    """Whether a line can exit with 0 although its check failed, as `pytest; echo done` can.

    Only a known test or build command can be hidden by another check that follows it.
    """
    if _STOPS_AT_FAILURE.search(line):
        return False
    checks = [one for one in simple_commands(line) if _checks(one) and not one.in_background]
    hidden = [one for one in checks if not one.decides_exit_code]
    return hidden == checks or any(_is_known_checker(one.words) for one in hidden)


def _piped_stages(pipelines: Iterable[Pipeline]) -> Iterator[Words]:
    """Yield each stage but the last, unless the last is itself the check, as `grep -q` is."""
    for *stages, last in pipelines:
        if not _is_assertion(last):
            yield from stages


def only_looks(words: Words) -> bool:
    """Whether a simple command only prints, filters or waits."""
    match words:
        case ("git", subcommand, *_):
            return subcommand in READ_ONLY_GIT_SUBCOMMANDS
        case ("find", *arguments):
            return not {"-delete", "-exec", "-execdir"} & set(arguments) or (
                "-exec" in arguments and only_looks(words[words.index("-exec") + 1 :][:2])
            )
        case ("sed" | "perl", *arguments) if _has_option(words, r"-[a-zA-Z]*i.*|--in-place.*"):
            return False
        case (_, "--version" | "--help") | ("exit",) | ("exit", "0"):
            return True
        case ("source" | ".", str(script)):
            return script.endswith("/activate")
        case (program, "freeze" | "list" | "ls" | "show", *_) if program in _PACKAGE_MANAGERS:
            return True
    return bool(words) and words[0] in _LOOKING_PROGRAMS


def is_search(words: Words) -> bool:
    """Whether a simple command exits with 1 when it merely finds nothing."""
    return words[0] in (*_SEARCH_PROGRAMS, "pgrep") or words[:2] == ("git", "grep")


def _checks(command: SimpleCommand) -> bool:
    if _is_assertion(command.words):
        return command.decides_exit_code
    return not (only_looks(command.words) or _edits(command))


def _edits(command: SimpleCommand) -> bool:
    words = command.words
    if only_looks(words):
        return command.redirected
    if words[0] in _PACKAGE_MANAGERS:
        return bool({"add", "ci", "install", "remove", "sync", "uninstall"} & set(words[1:2]))
    if words[0] == "perl":
        return _has_option(words, r"-[a-z0-9]*i.*")
    return words[0] in (*_EDITING_PROGRAMS, "sed", "find")


def _is_assertion(words: Words) -> bool:
    """Whether a command that changes nothing is run for its exit code."""
    if words[0] in _SEARCH_PROGRAMS:
        return _has_option(words, r"-[a-zA-Z]*q[a-zA-Z]*|--quiet")
    if words[:2] == ("git", "diff"):
        return _has_option(words, r"--exit-code|--quiet|--check")
    return words[0] in ("test", "diff", "cmp")


def _is_known_checker(words: Words) -> bool:
    """Whether a command is named for testing or building, as `pytest` and `npm run lint` are."""
    if _has_option(words, r"--(?:fix|write|update).*"):
        return False
    names = [word for word in words if word and not word.startswith("-") and word != "run"]
    while len(names) > 1 and _RUNS_SUBCOMMAND.fullmatch(names[0]):
        del names[0]
    return bool(names) and " " not in names[0] and bool(_CHECKER_NAME.search(names[0]))


def _has_option(words: Words, pattern: str) -> bool:
    return any(word and re.fullmatch(pattern, word) for word in words[1:])
