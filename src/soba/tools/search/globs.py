"""Parsing and matching the search tool's `glob` argument, in the forms that models write it."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import translate
from pathlib import Path
from unicodedata import normalize

from soba.core.errors import ToolError

_MAX_GLOBS = 100
_MAX_LENGTH = 4096
_MAX_MIXED_BRACKETS = 4
_TOO_MANY = f"`glob` has over {_MAX_GLOBS} alternatives. Use fewer."
_TOKEN = re.compile(r"\\.|\[[!^]?\]?(?:\\.|[^]\\])*\]|.", re.DOTALL)
_BRACES = re.compile(r"(?<!\\)\{([^{}]*)(?<!\\)\}")
_COMMA = re.compile(r"(?<!\\),")


class _Glob:
    """One glob, with no alternatives left in it."""

    def __init__(self, text: str, ignore_case: bool) -> None:
        self.excludes = text.startswith("!")
        self.text = re.sub(r"^\./", "/", text.removeprefix("!"))
        self.parts = [part for part in self.text.split("/") if part not in ("", ".")] or ["**"]
        self.is_anchored = "/" in (self.text.rstrip("/") if self.excludes else self.text)
        last = self.parts[-1]
        self._matches_files = not self.text.endswith("/")
        # A folder stands for all that is in it, but `*.js` does not mean the folder `next.js`.
        self.matches_folders = not self._matches_files or (
            not last.startswith("*.") if self.excludes else not re.search(r"[*?]", last)
        )
        self._matchers = [None if p == "**" else _compile(p, ignore_case) for p in self.parts]

    def matches(self, names: Sequence[str], any_depth: bool = False) -> bool:
        *_, reached = self._steps(names, any_depth)
        if self._matches_files and len(names) in reached:
            return True
        return self.matches_folders and any(count < len(names) for count in reached)

    def may_match_below(self, names: Sequence[str]) -> bool:
        *earlier, _ = self._steps(names, any_depth=False)
        return any(len(names) in reached for reached in earlier) or self.matches_all_below(names)

    def matches_all_below(self, names: Sequence[str]) -> bool:
        *_, reached = self._steps(names, any_depth=False)
        return bool(reached) and (self.matches_folders or self.parts[-1] == "**")

    def _steps(self, names: Sequence[str], any_depth: bool) -> Iterator[set[int]]:
        """Yield how many of the names the parts so far can stand for, before and after each."""
        reached = {0} if self.is_anchored and not any_depth else set(range(len(names) + 1))
        yield reached
        for matcher in self._matchers:
            if matcher is None:
                reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
            else:
                reached = {n + 1 for n in reached if n < len(names) and matcher.match(names[n])}
            yield reached


class Globs:
    """The files that a `glob` argument selects in `folder`. An empty one selects them all.

    A glob with a slash may start at the folder, at the workspace's root or at `/`.
    """

    def __init__(self, text: str, folder: Path, root: Path, *, ignore_case: bool = False) -> None:
        if len(text) > _MAX_LENGTH:
            raise ToolError(f"`glob` is over {_MAX_LENGTH} characters long.")
        text = normalize("NFC", text.strip())
        texts = _split(text)
        self.excludes_unmarked = text.startswith("!") and any(
            item[:1] not in ("", "!") for one in _expand_braces(text) for item in _list_items(one)
        )
        """Whether a list's first `!` also excludes an item with none, as in `!*.md,src/**`."""
        globs = [_Glob(one, ignore_case) for one in texts]
        self._includes = [glob for glob in globs if not glob.excludes]
        self._excludes = [glob for glob in globs if glob.excludes]
        self._any_case = [_Glob(one, True) for one in texts if not one.startswith("!")]
        self._from_top = _names(str(folder))
        self._from_root = _names(os.path.relpath(folder, root))

    def __bool__(self) -> bool:
        return bool(self._includes or self._excludes)

    def selects(self, name: str) -> bool:
        """Whether a file, given relative to the folder, is included and not excluded."""
        included = not self._includes or self._any(self._includes, name)
        return included and not self._any(self._excludes, name)

    def selects_in_any_case(self, name: str) -> bool:
        """Whether the file would be selected if the globs that include ignored case."""
        return self._any(self._any_case, name) and not self._any(self._excludes, name)

    def selects_at_any_depth(self, name: str) -> bool:
        """Whether the file would be selected if the globs that include began with `**/`."""
        included = any(glob.matches(_names(name), any_depth=True) for glob in self._includes)
        return included and not self._any(self._excludes, name)

    def may_select_below(self, name: str) -> bool:
        """Whether a file inside the folder `name` could be selected."""
        included = not self._includes or any(
            glob.may_match_below(names)
            for glob in self._includes
            for names in self._spellings(glob, _names(name))
        )
        return included and not any(
            glob.matches_all_below(names)
            for glob in self._excludes
            for names in self._spellings(glob, _names(name))
        )

    def spells_out(self, name: str) -> bool:
        """Whether a glob that includes has the last part of `name` in it, with no wildcard."""
        last = normalize("NFC", name.rpartition("/")[2])
        return any(last in glob.parts for glob in self._includes)

    def exclude_options(self) -> list[str]:
        """Options that keep ripgrep out of excluded folders. They never drop a selected file."""
        return [
            f"--glob=!{glob.text}"
            for glob in self._excludes
            if glob.matches_folders and re.fullmatch(r"[\w.*/-]+", glob.text, re.ASCII)
        ]

    def type_options(self) -> list[str]:
        """Options that spare ripgrep other extensions. They never drop a selected file."""
        options = []
        # --glob would bring ignored files back. A type does not, but it sees only the name.
        extensions = [
            "" if glob.matches_folders else glob.parts[-1].rpartition(".")[2]
            for glob in self._includes
            if not _BRACES.search(glob.text)  # what it selects has a brace, or the same extension
        ]
        if extensions and all(e.isascii() and e.isalnum() for e in extensions):
            for extension in dict.fromkeys(extensions):
                any_case = "".join(f"[{c.lower()}{c.upper()}]" for c in extension)
                options.append(f"--type-add=wanted:*{any_case}")
            options += ["--type-add=wanted:*[}]*", "--type=wanted"]
        return options

    def _any(self, globs: Sequence[_Glob], name: str) -> bool:
        names = _names(name) if globs else []
        return any(glob.matches(one) for glob in globs for one in self._spellings(glob, names))

    def _spellings(self, glob: _Glob, names: list[str]) -> Iterator[list[str]]:
        yield names
        if glob.is_anchored and self._from_root:
            yield self._from_root + names
        if glob.text.startswith("/"):
            yield self._from_top + names


def _names(path: str) -> list[str]:
    return [name for name in normalize("NFC", path).split("/") if name not in ("", ".")]


def _split(text: str) -> list[str]:
    """Expand braces and lists into single globs. One that excludes starts with `!`."""
    found = []
    for whole in _expand_braces(text):
        for glob in (whole, *_list_items(whole)):
            if bare := glob.removeprefix("!"):
                found.append(f"!{bare}" if "!" in (whole[:1], glob[:1]) else bare)
    if _BRACES.search(text):  # they may be in a name too, as in {{cookiecutter.name}}
        found.append(text)
    found = list(dict.fromkeys(found))
    if len(found) > _MAX_GLOBS:
        raise ToolError(_TOO_MANY)
    return found


def _list_items(text: str) -> list[str]:
    """Split at commas or spaces. These may be part of a file's name too."""
    items = _COMMA.split(text)
    if len(items) == 1 and all("*" in word for word in text.split()):
        return text.split()
    return [item.strip() for item in items]


def _expand_braces(glob: str) -> list[str]:
    finished, waiting = [], [glob]
    while waiting:
        glob = waiting.pop()
        if braces := _BRACES.search(glob):
            before, after = glob[: braces.start()], glob[braces.end() :]
            waiting += [before + choice + after for choice in _COMMA.split(braces[1])]
        else:
            finished.append(glob)
        if len(finished) > _MAX_GLOBS:
            raise ToolError(_TOO_MANY)
    return finished


def _compile(part: str, ignore_case: bool) -> re.Pattern[str]:
    """Compile the glob for one name. Each `[...]` is a character class, and also plain text."""
    readings = [_readings(token) for token in _TOKEN.findall(part)]
    if sum(len(choices) > 1 for choices in readings) <= _MAX_MIXED_BRACKETS:
        globs = list(map("".join, itertools.product(*readings)))
    else:
        globs = ["".join(choices[side] for choices in readings) for side in (0, -1)]
    return re.compile("|".join(map(translate, globs)), re.IGNORECASE if ignore_case else 0)


def _readings(token: str) -> tuple[str, ...]:
    """What a character, an escape or a pair of brackets may mean, in fnmatch's syntax."""
    if token == "[" or token.startswith("\\"):
        return (f"[{token[-1]}]" if token[-1] in "*?[" else token[-1],)
    if not token.startswith("["):
        return (token,)
    plain = re.sub(r"\\(.)", r"\1", token)
    return (re.sub(r"^\[\^", "[!", plain), plain.replace("[", "[[]"))
