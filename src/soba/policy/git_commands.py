"""Recognising the git commands that discard work or rewrite the whole work tree."""

import os
from collections.abc import Sequence
from pathlib import Path

from soba.policy.shell_parser import Words

_OPTIONS_WITH_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")


def without_git_options(words: Words) -> Words:
    """Drop git's global options, turning `git -C x clean` into `git clean`.

    Another program's words are returned unchanged.
    """
    if words[:1] != ("git",):
        return words
    start = 1
    while start < len(words) and (words[start] or "").startswith("-"):
        start += 2 if words[start] in _OPTIONS_WITH_VALUE else 1
    return ("git", *words[start:])


def _split_git_command(words: Words) -> tuple[str | None, set[str], list[str | None]]:
    """Split a git command into its subcommand, flags and operands. Another program has none."""
    flags: set[str] = set()
    operands: list[str | None] = []
    if words[:1] != ("git",) or len(words := without_git_options(words)) < 2:
        return None, flags, operands
    for word in words[2:]:
        if word and word.startswith("--"):
            flags.add(word.partition("=")[0])
        elif word and word.startswith("-"):
            flags.update(f"-{letter}" for letter in word[1:])
        else:
            operands.append(word)
    return words[1], flags, operands


def moves_whole_tree(commands: Sequence[Words]) -> bool:
    """Whether a line rewrites files anywhere in the work tree, from whichever folder it runs.

    A line that creates a repository, or changes to an unknown folder such as $TMPDIR, is assumed to
    act on another repository.
    """
    elsewhere = (("git", "init"), ("git", "clone"), ("cd", None))
    if any(w[:2] in elsewhere or w[:3] == ("git", "-C", None) for w in commands):
        return False
    return any(map(_moves_tree, commands))


def _moves_tree(words: Words) -> bool:
    subcommand, flags, operands = _split_git_command(words)
    match subcommand:
        case "checkout" | "switch":
            stays = len(operands) < 2 and flags & {"-b", "-c", "--create"}
            return not (stays or "--" in flags or "." in operands)
        case "stash":
            others = ("list", "show", "drop", "clear", "pop", "apply")
            return "--" not in flags and not (operands and operands[0] in others)
        case "reset":
            return bool(flags & {"--hard", "--merge", "--keep"})
        case _:
            return subcommand in (
                "merge",
                "rebase",
                "pull",
                "cherry-pick",
                "revert",
                "am",
                "bisect",
            )


def discards_work(words: Words, folder: Path) -> bool:
    """Whether a git command, run in `folder`, can lose uncommitted changes, commits or refs."""
    subcommand, flags, operands = _split_git_command(words)
    forced = bool(flags & {"-f", "--force"})
    action = operands[0] if operands else None

    match subcommand:
        case "reset":
            return bool(flags & {"--hard", "--merge"})
        case "clean":
            return not flags & {"-n", "--dry-run"}
        case "restore":
            return not flags & {"-S", "--staged"} or bool(flags & {"-W", "--worktree"})
        case "checkout":
            if forced or flags & {"--", "-B", "--ours", "--theirs", "--pathspec-from-file"}:
                return True
            if flags & {"-b", "--orphan"}:
                return False
            return len(operands) > 1 or any(_may_be_path(word, folder) for word in operands)
        case "switch":
            return forced or bool(flags & {"--discard-changes", "-C", "--force-create"})
        case "branch":
            return forced or bool(flags & {"-D", "-M"})
        case "stash":
            return action in ("drop", "clear")
        case "push":
            rewrites = flags & {"--force-with-lease", "--mirror", "-d", "--delete", "--prune"}
            return forced or bool(rewrites) or any(w and w[0] in "+:" for w in operands)
        case "reflog":
            return action in ("expire", "delete")
        case "rm" | "worktree" | "submodule" | "checkout-index":
            return forced
        case "update-ref":
            return "-d" in flags
        case "gc":
            return "--prune" in flags
        case _:
            return subcommand in ("prune", "filter-branch", "filter-repo")


def _may_be_path(word: str | None, folder: Path) -> bool:
    """Whether an operand of `git checkout` may be a path and not a branch.

    A file extension is enough, because after a `cd` the file would not be found from `folder`.
    """
    if word is None or "*" in word or word.startswith(":"):
        return True
    return os.path.lexists(folder / word) or os.path.splitext(word)[1][1:].isalpha()
