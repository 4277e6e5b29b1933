"""Finding the files that match a search, and recording why any others may have been missed."""

import asyncio
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from soba.core.errors import ToolError
from soba.system.git import repository_root
from soba.tools.search.file_list import FileList
from soba.tools.search.links import find_links, is_within
from soba.tools.search.notes import Notes
from soba.tools.search.patterns import wide_text_pattern
from soba.tools.search.process import Ignored, OutOfMemory, find_ignored, run_ripgrep
from soba.tools.search.query import Query

TIMEOUT_SECONDS = 60
# How long a search may spend on what it can do without, such as reading binary files to the end.
_EXTRA_SECONDS = 4
_IGNORED_SECONDS = 0.3
# Once there are more files than a page can show, the rest serve only to count and to sort them.
_OVERFLOW_SECONDS = 0.3
_SHALLOW_DEPTH = 3
# More names are kept than a page holds, so that a cut can say how many files are left.
_SPARE_NAMES = 5000
_MAX_ARGUMENTS = 500
_SAFE_FILE_MIB = 4
_SIZE_LIMIT = f"--max-filesize={_SAFE_FILE_MIB}M"
# A byte that cannot start a character, or a start with nothing to continue it.
_NOT_UTF8 = r"(?-u)(?:^|[\x01-\x7f])[\x80-\xc1\xf5-\xff]|[\xc2-\xf4](?:[\x01-\x7f\xc0-\xff]|$)"


class FileFinder:
    """Finds the files that match one query, and adds to `notes` what it could not cover."""

    def __init__(self, query: Query, notes: Notes) -> None:
        self._query = query
        self._notes = notes
        self._found = FileList(query.max_results + _SPARE_NAMES)
        self._other_case = FileList()
        self._deeper = FileList()
        self._ignored: Ignored = {}
        self._deadline = asyncio.get_running_loop().time() + TIMEOUT_SECONDS

    async def find(self) -> FileList:
        """Search the query's file or folder."""
        query, found = self._query, self._found
        await self._search(self._add)
        if not query.file and found.complete:
            await self._list_ignored()
            await self._search_named_ignored()
            await self._search_tracked_ignored()
            await self._search_links()
        self._notes.add_files("With `ignore_case`, `glob` also selects", self._other_case)
        if not query.pattern.isascii():
            await self._note_other_encodings()
        if not found.count and found.complete:
            await self._explain_no_results()
        return found

    def _add(self, name: str) -> None:
        globs = self._query.globs
        if globs.selects(name):
            self._found.add(name)
        elif globs.selects_in_any_case(name):
            self._other_case.add(name)
        elif not self._found.count and globs.selects_at_any_depth(name):
            self._deeper.add(name)

    async def _search(self, add: Callable[[str], None], *options: str) -> None:
        """Search for the pattern, giving up as little as time and memory demand."""
        query = self._query
        try:
            await self._search_in_time(add, [*query.pattern_options, *options])
        except OutOfMemory:
            if "--multiline" in query.pattern_options:
                cause = "is too large to search across lines"
            else:
                cause = "has a line that is too long for search"
            if query.file:
                raise ToolError(f"{query.display(query.file)} {cause}. Use bash.") from None
            await self._search_in_time(add, [*query.pattern_options, *options, _SIZE_LIMIT])
            self._notes.add(
                f"Files over {_SAFE_FILE_MIB} MiB were skipped, as one {cause}. "
                "Give one as `path`, or use bash."
            )

    async def _search_in_time(self, add: Callable[[str], None], options: list[str]) -> None:
        query, found = self._query, self._found
        if not query.file:
            if await self._scan(add, ["--binary", *options], may_overflow=True):
                return
            if found.count > query.max_results:
                found.complete = False
                return
            if query.pattern:
                self._notes.add("To save time, files were searched only up to a NUL byte.")
        left = self._deadline - asyncio.get_running_loop().time()
        if not await self._scan(add, options, seconds=left):
            found.complete = False
            self._notes.add(f"Stopped after {TIMEOUT_SECONDS} s.")

    async def _list_ignored(self) -> None:
        # A walk of its own, since with a type ripgrep would log every file, which is slow.
        try:
            async with asyncio.timeout_at(self._deadline):
                self._ignored = await find_ignored(
                    self._query, self._query.folder, self._scope_options(), [""]
                )
        except TimeoutError:
            self._found.complete = False

    async def _search_named_ignored(self) -> None:
        """Search the ignored files that `path` or `glob` asks for by name."""
        query = self._query
        if not self._ignored:
            return
        if await self._is_folder_ignored():
            named = set(self._ignored)
        else:
            named = set(filter(query.globs.spells_out, self._ignored))

        def add(name: str) -> None:
            if is_within(name, named):
                self._add(name)

        if named:
            await self._search(add, "--no-ignore")
            for name in named:
                self._ignored.pop(name, None)

    async def _search_tracked_ignored(self) -> None:
        """Search the files that git tracks although its rules match them, as `git grep` does."""
        query, candidates = self._query, FileList()
        names = [name for name, by_git in self._ignored.items() if by_git and self._may_hold(name)]
        # ripgrep would follow a link that it is given.
        names = [
            name for name in await self._tracked(names) if not (query.folder / name).is_symlink()
        ]
        options = [*query.pattern_options, "--binary", "--no-ignore-vcs"]
        finished = len(names) <= _MAX_ARGUMENTS
        try:
            if names and not await self._scan(candidates.add, options, names[:_MAX_ARGUMENTS]):
                finished = False
        except OutOfMemory:
            finished = False
        for name in await self._tracked(candidates.sorted()):
            self._add(name)
        if not (finished and candidates.complete):
            self._notes.add("Some files that are tracked but ignored were not searched.")

    async def _tracked(self, names: Sequence[str]) -> list[str]:
        paths = {os.path.join(self._query.folder, name): name for name in names}
        tracked = await asyncio.to_thread(self._query.filter_tracked, paths) if paths else ()
        return sorted(paths[path] for path in tracked)

    def _may_hold(self, name: str) -> bool:
        """Whether `glob` selects a file of this name, or could select one in such a folder."""
        return self._query.globs.selects(name) or self._query.globs.may_select_below(name)

    async def _is_folder_ignored(self) -> bool:
        """Whether the folder is ignored, or inside one that is, or has only ignored entries."""
        folder, root = self._query.folder, self._query.workspace.root
        entries = [name for name in os.listdir(folder) if not name.startswith(".")]
        if entries and all(name in self._ignored for name in entries):
            return True
        top = root if folder.is_relative_to(root) else repository_root(folder)
        if top is None or top == folder:
            return False
        name = folder.relative_to(top)
        above = ["" if parent == Path() else str(parent) for parent in name.parents]
        ignored = await find_ignored(
            self._query, top, ["--max-depth=1", *_walk_options(top)], above
        )
        return is_within(str(name), ignored)

    async def _search_links(self) -> None:
        query = self._query
        links = await asyncio.to_thread(find_links, query, self._ignored)
        searched = False
        if links.files:
            with suppress(OutOfMemory):
                searched = await self._scan(self._add, query.pattern_options, links.files)
        skipped = FileList.of(links.not_followed + ([] if searched else links.files))
        self._notes.add_files("Links not followed", skipped, "Try one as `path`.")
        if not links.complete:
            self._notes.add("Links may have been skipped.")

    async def _note_other_encodings(self) -> None:
        files = await self._selected([f"--regexp={_NOT_UTF8}"])
        self._notes.add_files("Only ASCII can match in files that are not UTF-8", files)

    async def _explain_no_results(self) -> None:
        query, notes = self._query, self._notes
        notes.add_files("With **/ before it, `glob` selects", self._deeper)
        if any(map(self._may_hold, self._ignored)):
            await self._note_ignored()
        if wide := wide_text_pattern(query.pattern):
            any_case = [option for option in query.pattern_options if option == "--ignore-case"]
            files = await self._selected([f"--regexp={wide}", "--text", _SIZE_LIMIT, *any_case])
            notes.add_files("Matches as UTF-16 or UTF-32", files, "Use bash (iconv).")
        if query.pattern and query.globs and not notes.names_files:
            files = await self._selected(["--files"])
            if not files.count and files.complete:
                place = query.display(query.file) or "the workspace"
                notes.add(f"`glob` selects no file to search in {place}.")

    async def _note_ignored(self) -> None:
        options = [*self._query.pattern_options, "--no-ignore"]
        files = await self._selected(options, _IGNORED_SECONDS)
        if not files.complete:  # a folder of dependencies may have used up the time
            shallow = [*options, f"--max-depth={_SHALLOW_DEPTH}", _SIZE_LIMIT]
            for name in (await self._selected(shallow, _IGNORED_SECONDS)).sorted():
                files.add(name)
        self._notes.add_files("Ignored files match", files, "Give a file or folder as `path`.")
        if not files.count and not files.complete:
            self._notes.add("Not all ignored files were checked.")

    async def _selected(self, options: Iterable[str], seconds: float | None = None) -> FileList:
        """The files that `glob` selects among those that a quick search with `options` finds."""
        files = FileList()

        def add(name: str) -> None:
            if self._query.globs.selects(name):
                files.add(name)

        try:
            files.complete = await self._scan(add, options, seconds=seconds)
        except OutOfMemory:
            files.complete = False
        return files

    async def _scan(
        self,
        add: Callable[[str], None],
        options: Iterable[str],
        names: Sequence[str] = (),
        seconds: float | None = None,
        *,
        may_overflow: bool = False,
    ) -> bool:
        """Pass each file that ripgrep finds to `add`, and return whether it ended in time.

        With `may_overflow`, it gets little more time once the results fill a page.
        """
        query = self._query
        # Of two modes the later one holds, and `options` may have --files.
        options = ["--files-with-matches", *options, *self._scope_options()]
        options += query.globs.type_options()
        # The limit on size bounds memory too, but not for a file that is given by name.
        running = run_ripgrep(
            query,
            options,
            names or [query.file],
            bound_memory=bool(names or query.file) or _SIZE_LIMIT not in options,
        )
        try:
            async with running as ripgrep:
                async with asyncio.timeout(
                    _EXTRA_SECONDS if seconds is None else seconds
                ) as timeout:
                    async for name in ripgrep.names():
                        if not query.is_excluded(name):
                            add(name)
                        if may_overflow and self._found.count > query.max_results:
                            may_overflow = False
                            timeout.reschedule(
                                asyncio.get_running_loop().time() + _OVERFLOW_SECONDS
                            )
                    if not await ripgrep.finish():
                        self._notes.add("Some files could not be read.")
        except TimeoutError:
            return False
        return True

    def _scope_options(self) -> list[str]:
        """The options that say which folders ripgrep enters."""
        query = self._query
        options = [*_walk_options(query.folder), *query.globs.exclude_options()]
        if not query.globs.spells_out(".git"):
            options.append("--glob=!.git")
        for name in query.excluded:
            options.append("--iglob=!/" + re.sub(r"[][*?{}\\ ]", r"\\\g<0>", name))
        return options


def _walk_options(folder: Path) -> list[str]:
    # Inside a repository, --no-require-git would also apply the ignore files above it.
    return ["--hidden"] if repository_root(folder) else ["--hidden", "--no-require-git"]
