"""Choosing the prefix that a question offers to allow, and finding what a prefix must cover."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from soba.policy.shell_parser import ParsedCommandLine, Words

# Programs that run what their arguments say, or whose name says nothing of the harm they can do.
_NEVER_OFFERED = {
    *("builtin", "busybox", "chroot", "command", "coproc", "doas", "env", "eval", "exec", "find"),
    *("flock", "ionice", "nice", "nohup", "parallel", "script", "setsid", "stdbuf", "strace", "su"),
    *("sudo", "time", "timeout", "trap", "unshare", "watch", "xargs", "xvfb-run", "source", "."),
    *("awk", "gawk", "mawk", "sed", "ed", "ex", "vi", "vim", "gdb", "osascript", "screen", "tmux"),
    *("rm", "rmdir", "mv", "cp", "ln", "dd", "tee", "shred", "truncate", "unlink", "install"),
    *("chmod", "chown", "chgrp", "kill", "killall", "pkill", "rsync", "tar", "unzip", "patch"),
    *("curl", "wget", "nc", "socat", "ssh", "scp", "psql", "mysql", "sqlite3", "redis-cli"),
    *("cd", "pushd", "alias", "hash", "enable", "printf", "read", "set", "shopt"),
}
_INTERPRETER = re.compile(
    r"(i?python|pypy|node|nodejs|ts-node|tsx|ruby|perl|php|lua|luajit|julia|java|R|Rscript"
    r"|sh|bash|dash|zsh|ksh|csh|tcsh|fish|pwsh)[\d.]*"
)
# What follows these is a command of its own.
_RUNNERS = {
    *("npx", "bunx", "uvx", "npm exec", "npm x", "pnpm exec", "pnpm dlx", "yarn exec", "yarn dlx"),
    *("bun x", "uv run", "uv tool run", "poetry run", "pipenv run", "pipx run", "pdm run"),
    *("hatch run", "conda run", "pixi run", "bundle exec", "composer exec", "mise exec"),
    *("stack exec", "cabal exec"),
}
# These are too broad without the next word, which is a subcommand, a target or a script.
_COMMAND_GROUPS = {
    *("git", "git stash", "git remote", "git submodule", "git worktree", "git bisect", "hg", "svn"),
    *("npm", "npm run", "npm run-script", "pnpm", "pnpm run", "yarn", "yarn run", "bun", "bun run"),
    *("deno", "deno run", "deno task", "pip", "pip3", "pipx", "uv", "uv pip", "uv tool", "poetry"),
    *("pipenv", "pdm", "hatch", "conda", "pixi", "cargo", "rustup", "go", "go mod", "go tool"),
    *("make", "just", "task", "rake", "mvn", "mvnw", "gradle", "gradlew", "sbt", "bazel", "mise"),
    *("dotnet", "swift", "dart", "flutter", "mix", "stack", "cabal", "zig", "bundle", "gem"),
    *("rails", "composer", "docker", "docker compose", "docker-compose", "podman", "kubectl"),
    *("helm", "terraform", "aws", "az", "gcloud", "gh", "gh pr", "gh issue", "gh repo", "gh run"),
    *("apt", "apt-get", "brew", "systemctl", "manage.py", "artisan"),
}
# These subcommands run whatever follows.
_NEVER_OFFERED |= {
    *("deno eval", "bun exec", "yarn node", "rustup run", "docker run", "docker exec"),
    *("podman run", "podman exec", "kubectl exec", "git bisect run", "git submodule foreach"),
}
# These have no subcommands, so a plain word after one is a file or a pattern.
_SINGLE_PURPOSE = {
    *("pytest", "unittest", "mypy", "pyright", "flake8", "pylint", "black", "isort", "tox", "jest"),
    *("mocha", "eslint", "prettier", "tsc", "rspec", "rubocop", "phpunit", "gcc", "g++", "clang"),
    *("ls", "cat", "head", "tail", "wc", "grep", "rg", "diff", "tree", "stat", "file", "which"),
    *("du", "echo", "mkdir", "touch"),
}
# Such a word needs no quoting, and looks on a screen like what it is.
_PLAIN_WORD = re.compile(r"[A-Za-z0-9_./@:][A-Za-z0-9_./@:+-]{0,79}")
_SUBCOMMAND = re.compile(r"[a-z][a-z0-9:_-]*")
_MAX_PREFIX_WORDS = 8

_LINE_COUNT = r"-[nc]?[+-]?\d+|--(lines|bytes)=[+-]?\d+"
# The options with which each of these programs only filters its input.
_FILTER_OPTIONS = {
    "cat": r"-n",
    "head": _LINE_COUNT,
    "tail": _LINE_COUNT,
    "wc": r"-[lwcm]+",
    "sort": r"-[rnuhV]+",
    "uniq": r"-[cdui]+",
    "grep": r"-[EFPacinoqvwx]+|-[ABCm]\d+|--colou?r=\w+|--line-buffered",
}
_OPTIONS_WITH_COUNT = {"head": r"-[nc]", "tail": r"-[nc]", "grep": r"-[ABCm]"}
_FOLDER = re.compile(r"[^-\0][^\0]*")
_MAX_FOLDERS = 16


def suggest_prefix(words: Words) -> str:
    """The start of a command that names what it does, or "" if every start is too broad."""
    length = _prefix_length(words[:_MAX_PREFIX_WORDS])
    return " ".join(filter(None, words[:length]))


def _prefix_length(words: Words) -> int:
    """Count the words of a command's prefix. 0 means that it has none."""
    if not (program := _plain_word(words, 0)):
        return 0
    name, length = program.rpartition("/")[2], 1
    if _INTERPRETER.fullmatch(name):
        if name.startswith(("python", "pypy")) and words[1:2] == ("-m",):
            return _with_inner_prefix(words, 2)
        script = _plain_word(words, 1)
        is_file = re.search(r"[./]", script) and not re.search(r"(^|/)(dev|proc)/", script)
        return _with_inner_prefix(words, 1) if is_file else 0
    while name in _COMMAND_GROUPS:
        if not (word := _plain_word(words, length)):
            return 0
        name, length = f"{name} {word}", length + 1
    if name in _NEVER_OFFERED:
        return 0
    if name in _RUNNERS:
        return _with_inner_prefix(words, length)
    if length == 1 and name not in _SINGLE_PURPOSE and _SUBCOMMAND.fullmatch(_plain_word(words, 1)):
        return 2
    return length


def _with_inner_prefix(words: Words, start: int) -> int:
    inner = _prefix_length(words[start:])
    return start + inner if inner else 0


def _plain_word(words: Words, index: int) -> str:
    word = words[index] if index < len(words) else None
    return word if word and _PLAIN_WORD.fullmatch(word) else ""


def significant_commands(line: ParsedCommandLine, workspace: Path) -> Iterator[Words]:
    """Yield a line's commands, except those that only go with another and touch no file.

    Those are a `cd` inside the workspace, a filter of its input such as `tail -20`, `echo` and
    `true`.
    """
    only_exit_code_varies = not any(
        re.search(r"[$`*?\[{~<>]", text.replace("$?", "")) for text in line.unknown
    )
    # A `cd` may fail, or be in a subshell, so every folder that the shell has been in still counts.
    folders = {workspace}
    for words in line.commands:
        match words:
            case ("cd", str(target)) if _FOLDER.fullmatch(target) and len(folders) < _MAX_FOLDERS:
                with suppress(OSError):  # a link that cannot be read may lead anywhere
                    paths = (os.path.normpath(folder / target) for folder in folders)
                    reached = {Path(os.path.realpath(path)) for path in paths}
                    if all(folder.is_relative_to(workspace) for folder in reached):
                        folders |= reached
                        continue
            case ("echo" | "true", *_) if None not in words or only_exit_code_varies:
                continue
            case _ if _is_filter(words):
                continue
        yield words


def _is_filter(words: Words) -> bool:
    program, *arguments = words or (None,)
    if program not in _FILTER_OPTIONS or None in arguments:
        return False
    operands, rest = 0, (word or "" for word in arguments)
    for word in rest:
        if program in _OPTIONS_WITH_COUNT and re.fullmatch(_OPTIONS_WITH_COUNT[program], word):
            word += next(rest, "")
        if not word.startswith("-"):
            operands += 1
        elif not re.fullmatch(_FILTER_OPTIONS[program], word):
            return False
    return operands == (1 if program == "grep" else 0)  # grep's is its pattern
