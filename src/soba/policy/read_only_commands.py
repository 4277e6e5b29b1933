"""Recognising read-only commands, which need not wait for a snapshot."""

from soba.policy.shell_parser import Words, parse

READ_ONLY_PROGRAMS = {
    *("basename", "cat", "cd", "cmp", "cut", "df", "diff", "dirname", "du", "echo", "false"),
    *("grep", "head", "id", "ls", "nl", "printf", "pwd", "readlink", "realpath", "sleep", "stat"),
    *("tail", "test", "tr", "true", "uname", "wc", "which", "whoami"),
}
# These programs are read-only unless an argument starts with one of the listed prefixes.
_UNSAFE_OPTIONS = {
    "find": ("-delete", "-exec", "-ok", "-fprint", "-fls"),
    "rg": ("--pre", "--hostname-bin"),
    "git": ("--out", "--ext-diff", "--textconv", "--open", "-O"),
}
READ_ONLY_GIT_SUBCOMMANDS = {
    "blame",
    "diff",
    "grep",
    "log",
    "ls-files",
    "rev-parse",
    "show",
    "status",
}


def is_read_only(line: str) -> bool:
    """Whether a command line is known to change no file. When in doubt, the answer is False."""
    parsed = parse(line)
    return parsed.understood and parsed.plain and all(map(_is_read_only_command, parsed.commands))


def _is_read_only_command(words: Words) -> bool:
    program, *arguments = words or (None,)
    if program == "git" and not (arguments and arguments[0] in READ_ONLY_GIT_SUBCOMMANDS):
        return False
    if program in _UNSAFE_OPTIONS:
        return all(
            word is not None and not word.startswith(_UNSAFE_OPTIONS[program]) for word in arguments
        )
    return program in READ_ONLY_PROGRAMS
