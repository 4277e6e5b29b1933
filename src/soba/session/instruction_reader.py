"""Reading the instruction files of folders and of the user, with all that they import."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from soba.core.errors import ToolError
from soba.core.markdown_imports import (
    MAX_IMPORT_DEPTH,
    file_names,
    find_imports,
    has_only_imports,
    is_clearly_a_path,
    is_document,
)
from soba.engine.environment_facts import quote_path
from soba.sandbox.workspace import Workspace
from soba.session.front_matter import split_front_matter
from soba.session.markdown_files import (
    MAX_FILES,
    NOT_UTF8,
    PathRules,
    is_project_subfolder,
    markdown_files,
    read_text,
)
from soba.system.files import resolve_path

if TYPE_CHECKING:
    from soba.session.instruction_rules import RulePaths

MAX_TOTAL_CHARACTERS = 1_000_000
"""With `MAX_FILES`, the most that one session reads, in force or not."""

_MAX_CHARACTERS = 64 << 10  # more than any budget, so a file that is read in part is also cut
_OVERRIDE = "AGENTS.override.md"


class InstructionFile(Struct, kw_only=True, eq=False):
    """An instruction file as it was read."""

    name: str
    """Relative to the workspace, or for a file of the user's, absolute."""
    target: Path
    """Where its links lead."""
    size: int = 0
    text: str = ""
    """What it adds to the other files."""
    note: str = ""
    """Why it adds nothing, or what is wrong with its text."""
    warning: str = ""
    """The same as a sentence, if the user should be told without asking."""
    is_left_out: bool = False
    is_users: bool = False
    order: tuple[int, ...] = ()
    """Its place among the files that are read with it: its folder's, its own, and its imports'."""
    is_rule: bool = False
    paths: "RulePaths | None" = None
    """For a rule that holds only for some files, which."""

    @property
    def import_depth(self) -> int:
        """How many imports led to it."""
        return len(self.order) - 2

    def leave_out(self, reason: str, *, warn: bool = True) -> None:
        """Drop its text. `reason` is a clause, such as "it does not exist"."""
        self.text, self.is_left_out, self.note = "", True, f"left out: {reason}"
        sentence = f"The instructions in {quote_path(self.name)} are left out: {reason}."
        self.warning = sentence if warn else ""


class InstructionReader:
    """Reads instruction files under the workspace's path rules. No file's text is given twice."""

    def __init__(self, workspace: Workspace) -> None:
        self.waiting_rules: list[InstructionFile] = []
        """The rules with `paths` that have been read, until they are passed to `with_imports`."""
        self.is_over_limit = False
        """Whether files have been passed over for `MAX_FILES` or `MAX_TOTAL_CHARACTERS`."""
        self._workspace = workspace
        self._rules = PathRules(workspace)
        self._repository = self._rules.repository
        self._taken: dict[Path, str] = {}
        """The name under which each resolved file has been given or refused."""
        self._overridden: dict[Path, InstructionFile] = {}
        self._count = self._characters = 0

    def read_users(self, path: Path) -> list[InstructionFile]:
        """Read the user's own file and its imports."""
        file = self._read(path, (0, 0), is_users=True)
        return self.with_imports([self._take(file)] if file else [])

    def read_folders(self, folders: Sequence[Path]) -> list[InstructionFile]:
        """Read the files of `folders`, which are given outermost first, in the model's order."""
        # The nearest folder goes first, so that the limit on files reaches it last.
        nearest_first = reversed(list(enumerate(folders)))
        files = self.with_imports([f for n, at in nearest_first for f in self._read_folder(at, n)])
        unused = [file for file in self._overridden.values() if file.target not in self._taken]
        self._taken |= {file.target: file.name for file in unused}
        return sorted([*files, *unused], key=lambda file: file.order)

    def with_imports(self, files: Iterable[InstructionFile]) -> list[InstructionFile]:
        """Return `files` and all that they import, each import after the file that names it."""
        found = list(files)
        self._taken |= {file.target: file.name for file in found if file.paths}
        # Breadth first, so that a file is reached by its shortest chain of imports.
        queue = deque(found)
        while queue and not self.is_over_limit:
            if "@" in (importer := queue.popleft()).text:
                found += (imported := list(self._read_imports(importer)))
                queue += imported
        self.waiting_rules = [rule for rule in self.waiting_rules if rule.target not in self._taken]
        return sorted(found, key=lambda file: file.order)

    def _read_folder(self, folder: Path, place: int) -> Iterator[InstructionFile]:
        names = [_OVERRIDE, "AGENTS.md", "CLAUDE.md"]
        if has_claude_folder := is_project_subfolder(folder / ".claude", self._workspace):
            names.append(".claude/CLAUDE.md")
        numbered = list(enumerate(names))
        if not self._workspace.confined:  # it is the owner's personal file, and the last word
            numbered.append((2 * MAX_FILES, "CLAUDE.local.md"))
        texts: dict[str, str] = {}
        for number, name in numbered:
            if not os.path.lexists(path := f"{folder}/{name}"):
                continue
            if not (file := self._read(Path(path), (place, number))):
                return
            text, is_overridden = file.text, name == "AGENTS.md" and bool(texts)
            if is_overridden and file.target not in self._taken:
                file.leave_out(f"{_OVERRIDE} replaces it", warn=False)
                self._overridden[file.target] = file
            else:
                yield self._take(file, same_as=texts.get(text))
            if text:
                texts.setdefault(text, file.name)
        if has_claude_folder and os.path.isdir(f"{folder}/.claude/rules"):
            yield from self._read_rules(folder, place, first_number=len(names))

    def _read_rules(self, folder: Path, place: int, first_number: int) -> Iterator[InstructionFile]:
        from soba.session.instruction_rules import RulePaths

        found = markdown_files(folder / ".claude/rules", self._rules.resolve)
        for number, (path, problem) in enumerate(found, first_number):
            if not (rule := self._read(path, (place, number))):
                return
            if problem:
                rule.leave_out(problem)
            try:
                fields, body = split_front_matter(rule.text)
                rule.text, rule.is_rule = body.strip(), True
                rule.paths = RulePaths.parse(fields.get("paths"), folder)
            except ToolError as error:
                rule.leave_out(str(error))
            if rule.paths and rule.text and rule.target not in self._taken:
                self.waiting_rules.append(rule)
            else:
                yield self._take(rule)

    def _read_imports(self, importer: InstructionFile) -> Iterator[InstructionFile]:
        def locate(mention: str) -> Path:
            paths = [importer.target.parent / os.path.expanduser(n) for n in file_names(mention)]
            return next(filter(os.path.lexists, paths), paths[0]) if paths[1:] else paths[0]

        def is_new_file(mention: str) -> bool:
            if not (is_clearly_a_path(mention) or os.path.isfile(locate(mention))):
                return False
            target = resolve_path(locate(mention))
            if target in self._overridden and importer.target.name != _OVERRIDE:
                return False
            if not (importer.is_users or self._repository.contains(target)):
                # What is said of it must not depend on whether it exists.
                return is_clearly_a_path(mention) and target not in self._taken
            return target not in self._taken and not os.path.isdir(target)

        mentions = find_imports(importer.text, is_new_file)
        if has_only_imports(importer.text) and all(map(is_document, importer.text.split())):
            importer.text, importer.note = "", "only imports"
        for number, mention in enumerate(mentions):
            order = (*importer.order, number)
            if not (file := self._read(locate(mention), order, is_users=importer.is_users)):
                return
            if file.target in self._taken:  # two spellings of one path
                continue
            file.is_rule = importer.is_rule
            if file.import_depth > MAX_IMPORT_DEPTH:
                file.leave_out(f"imports can be only {MAX_IMPORT_DEPTH} deep")
            elif file.is_users and file.text and not self._is_guarded(file.target, mention):
                file.leave_out("tools could change it. Import it by a path with ./ or ~/ first")
            elif file.warning and file.text and not is_document(mention):
                file.leave_out("it is not UTF-8 text")
            if file.is_left_out:
                file.warning += f" {quote_path(importer.name)} imports it."
            yield self._take(file)

    def _is_guarded(self, target: Path, mention: str) -> bool:
        from soba.sandbox.personal_files import may_import_for_user

        return may_import_for_user(mention) and target in self._workspace.read_only_paths

    def _take(self, file: InstructionFile, same_as: str | None = None) -> InstructionFile:
        """Record that a file has been given, or empty it if that or a copy has been already."""
        if (first := self._taken.get(file.target, same_as)) and not file.is_left_out:
            file.text, file.warning, file.note = "", "", f"the same as {quote_path(first)}"
        self._taken.setdefault(file.target, file.name)
        return file

    def _read(
        self, path: Path, order: tuple[int, ...], *, is_users: bool = False
    ) -> InstructionFile | None:
        """Read one file, or return None if too much has been read."""
        self._count += 1
        if self._count > MAX_FILES or self._characters > MAX_TOTAL_CHARACTERS:
            self.is_over_limit = True
            return None
        name = os.path.normpath(path)
        if not is_users and Path(name).is_relative_to(self._repository.root):
            name = os.path.relpath(name, self._workspace.root)
        file = InstructionFile(name=name, target=resolve_path(path), order=order, is_users=is_users)
        resolve = self._rules.resolve_for_user if is_users else self._rules.resolve
        try:
            text, file.size = read_text(resolve(path), _MAX_CHARACTERS)
        except ToolError as error:
            file.leave_out(str(error))
            return file
        file.text = text.rstrip().lstrip("\n")
        self._characters += len(text)
        if "\ufffd" in text:
            file.note = NOT_UTF8
            file.warning = f"{quote_path(name)} is {NOT_UTF8}. Save the file as UTF-8."
        return file
