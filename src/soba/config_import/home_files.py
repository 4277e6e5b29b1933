"""The instructions, commands and skills in Soba's home, as a place that an import writes to."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from soba.config.home import HomePaths
from soba.config_import.findings import COMMANDS, INSTRUCTIONS, MAX_ENTRIES, SKILLS, ImportItem
from soba.config_import.locations import claude_home, codex_home
from soba.config_import.source_files import read_regular_file
from soba.core.errors import ConfigError
from soba.system.files import make_private_dir, replace_file, resolve_path

MAX_SKILL_BYTES = 50 << 20


class SkillFolder(Struct, frozen=True):
    """The files of a skill: each one's name within it, and its resolved path."""

    files: dict[str, Path]

    def digest(self) -> str:
        """A hash of the files' names and contents. Raises OSError or ConfigError."""
        total = hashlib.sha256()
        for name, path in sorted(self.files.items()):
            content = read_regular_file(path, MAX_SKILL_BYTES)
            total.update(os.fsencode(name) + b"\0" + hashlib.sha256(content).digest())
        return total.hexdigest()


def walk_files(folder: Path, skipped: Collection[str] = ()) -> Iterator[Path]:
    """Yield all but the folders below `folder`, through links. Raises OSError or ConfigError."""
    waiting, count = [(folder, frozenset[Path]())], 0
    while waiting:
        parent, above = waiting.pop()
        if (resolved := resolve_path(parent)) in above:
            continue
        for name in sorted(set(os.listdir(parent)).difference(skipped)):
            if (count := count + 1) > MAX_ENTRIES:
                raise ConfigError(f"It has over {MAX_ENTRIES:,} files, the limit.")
            if os.path.isdir(parent / name):
                waiting.append((parent / name, above | {resolved}))
            else:
                yield parent / name


class HomeFiles:
    """Reads and writes the items that are files. Methods raise OSError or ConfigError."""

    def __init__(self, home: HomePaths) -> None:
        self._home = home

    def path(self, target: str, name: str) -> Path:
        """The file or folder that holds an item."""
        if target == INSTRUCTIONS:
            return self._home.instructions_file
        return (self._home.commands if target == COMMANDS else self._home.config / SKILLS) / name

    def exists(self, target: str) -> bool:
        """Whether the file or folder for a whole target is there."""
        return os.path.lexists(self.path(target, ""))

    def get(self, item: ImportItem) -> Any:
        """What is in an item's place now, or None."""
        path = self.path(item.target, item.name)
        if not os.path.lexists(path):
            return None
        if item.target == COMMANDS:
            return read_regular_file(resolve_path(path))
        if item.target == SKILLS:
            found = walk_files(path, ("__pycache__", ".DS_Store"))
            return SkillFolder({str(one.relative_to(path)): resolve_path(one) for one in found})
        text = self._instructions().replace("\r\n", "\n").removeprefix("\ufeff")
        if block := _block_pattern(item.name).search(text):
            return block[1].strip("\n")
        return item.value if f"\n{item.value}\n" in f"\n{text}\n" else None

    def require_own(self, item: ImportItem, sources: Collection[Path]) -> None:
        """Raise ConfigError if a link would make writing an item change another agent's file."""
        target = resolve_path(self.path(item.target, item.name))
        homes = [resolve_path(home) for home in (claude_home(), codex_home())]
        folders = (resolve_path(home / name) for home in homes for name in (COMMANDS, SKILLS))
        if target in sources or any(map(target.is_relative_to, (*homes, *folders))):
            raise ConfigError("It links to the other agent's files.")

    def put(self, item: ImportItem) -> None:
        """Write an item, in one step. Only its owner can read it, as it may hold secrets."""
        path = self.path(item.target, item.name)
        make_private_dir(path.parent)
        if item.target == COMMANDS:
            replace_file(path, item.value)
        elif item.target == SKILLS:
            _replace_folder(resolve_path(path), item.value)
        else:
            text = _with_block(self._instructions(), item.name, item.value)
            replace_file(path, text.encode(errors="surrogateescape"))

    def _instructions(self) -> str:
        path = resolve_path(self._home.instructions_file)
        data = read_regular_file(path) if os.path.exists(path) else b""
        if b"\0" in data:
            raise ConfigError("It is not UTF-8 text. Save it as UTF-8.")
        return data.decode(errors="surrogateescape")


def _markers(name: str) -> tuple[str, str]:
    return f"<!-- Imported from {name} -->", f"<!-- End of {name} -->"


def _block_pattern(name: str) -> re.Pattern[str]:
    start, end = map(re.escape, _markers(name))
    return re.compile(f"{start}(.*?){end}", re.DOTALL)


def _with_block(text: str, name: str, body: str) -> str:
    """Replace the block of this name, or else append it. All other text stays as it is."""
    newline = "\r\n" if "\r\n" in text else "\n"
    start, end = _markers(name)
    block = f"{start}\n\n{body}\n\n{end}".replace("\n", newline)
    if found := _block_pattern(name).search(text):
        return text[: found.start()] + block + text[found.end() :]
    gap = newline if text.endswith("\n") else newline * 2
    return f"{text}{gap if text else ''}{block}{newline}"


def _replace_folder(folder: Path, skill: SkillFolder) -> None:
    import tempfile

    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".import-") as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        for name, source in skill.files.items():
            make_private_dir((new / name).parent)
            replace_file(new / name, read_regular_file(source, MAX_SKILL_BYTES), sync=False)
            if os.access(source, os.X_OK):
                (new / name).chmod(0o700)
        if os.path.lexists(folder):
            folder.rename(old)
        try:
            new.rename(folder)
        except BaseException:
            if old.exists():
                old.rename(folder)
            raise
