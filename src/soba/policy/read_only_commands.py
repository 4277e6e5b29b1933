"""Telling the commands that only look, so that they need not wait for a snapshot."""

from soba.policy.shell_parser import Words, parse

_PROGRAMS = {
    *("basename", "cat", "cd", "cmp", "cut", "df", "diff", "dirname", "du", "echo", "false"),
    *("grep", "head", "id", "ls", "nl", "printf", "pwd", "readlink", "realpath", "sleep", "stat"),
    *("tail", "test", "tr", "true", "uname", "wc", "which", "whoami"),
}
# These only look, unless they are given an option that starts like one of their own here.
_UNLESS = {
    "find": ("-delete", "-exec", "-ok", "-fprint", "-fls"),
    "rg": ("--pre", "--hostname-bin"),
    "git": ("--out", "--ext-diff", "--textconv", "--open", "-O"),
}
_GIT = {"blame", "diff", "grep", "log", "ls-files", "rev-parse", "show", "status"}


def is_read_only(line: str) -> bool:
    parsed = parse(line)
    return parsed.understood and parsed.plain and all(map(_only_looks, parsed.commands))


def _only_looks(words: Words) -> bool:
    program, *arguments = words or (None,)
    if program == "git" and not (arguments and arguments[0] in _GIT):
        return False
    if program in _UNLESS:
        return all(word is not None and not word.startswith(_UNLESS[program]) for word in arguments)
    return program in _PROGRAMS
