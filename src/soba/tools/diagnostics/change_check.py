"""Asking a running language server which errors one change introduces."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from soba.tools.diagnostics.change import FileChange, Problem
from soba.tools.diagnostics.client import LanguageClient
from soba.tools.diagnostics.comparison import CheckedText, new_problems
from soba.tools.diagnostics.connection import RequestFailed
from soba.tools.diagnostics.protocol import FILE_CHANGED, FILE_CREATED, FILE_DELETED
from soba.tools.diagnostics.source_index import SourceIndex, decode_source, identifiers

MAX_OTHER_FILES = 20
"""How many files are checked besides the changed ones."""


class ChangeCheck:
    """The errors before and after one change, in the changed files and in some that it affects.

    The changed files are waited for without limit. The others are checked only until a deadline.
    """

    def __init__(
        self,
        client: LanguageClient,
        index: SourceIndex,
        changes: Sequence[FileChange],
        edited: Sequence[Path],
    ) -> None:
        """`edited` are the files of earlier changes, the latest first."""
        self.skipped_importers = False
        """Whether a file that seems to import a changed one was not checked."""
        self._client, self._index, self._changes = client, index, changes
        self._written = [change for change in changes if change.after is not None]
        self._before: dict[Path, CheckedText] = {}
        """The old state of each file that is checked, by its path after the change."""
        self._importers: list[Path] = []
        self._knows_all_importers = True
        self._edited = edited
        self._others: list[Path] = []

    async def record_baseline(self, others_deadline: float) -> None:
        """Bring the server up to date with the disk, and note the errors that there are now."""
        client, index = self._client, self._index
        old = {
            change.moved_from or change.target: decode_source(change.before)
            for change in self._changes
            if change.before is not None
        }
        changed = {*old, *(change.target for change in self._changes)}
        client.announce(await asyncio.to_thread(index.scan))
        written = {change.target for change in self._written}
        for path in changed:
            index.expect_change(path, stays=path in written)
        for path, text in old.items():
            client.show(path, text)
        recent = [path for path in client.open_files() if path not in changed][-MAX_OTHER_FILES:]
        texts = await asyncio.to_thread(self._read, recent)
        for path, text in texts.items():
            client.show(path, text)
        client.keep_open({*old, *texts})
        await client.wait_until_idle()
        for change in self._written:
            self._before[change.target] = (
                CheckedText("", ())
                if change.before is None
                else await client.check(change.moved_from or change.target)
            )

        if not client.pushes:  # a pushing server would check each opened file before the changed
            halfway = (time.monotonic() + others_deadline) / 2
            self._importers, self._knows_all_importers = await asyncio.to_thread(
                lambda: index.importers(changed, _touched_names(self._changes), halfway)
            )
        edited = [path for path in self._edited if path not in changed]
        others = list(dict.fromkeys([*self._importers, *edited]))[:MAX_OTHER_FILES]
        found = await self._check_until(
            others_deadline, await asyncio.to_thread(self._read, others)
        )
        self._before |= found
        self._others = list(found)

    async def find_new(self, others_deadline: float) -> dict[Path, list[Problem]]:
        """Show the server the written change, and return the new errors in each checked file."""
        client = self._client
        self._show_written()
        gone = {change.target for change in self._changes if change.after is None}
        gone |= {change.moved_from for change in self._changes if change.moved_from}
        gone -= {change.target for change in self._written}
        client.keep_open(set(client.open_files()) - gone)
        events = dict.fromkeys(gone, FILE_DELETED)
        for change in self._written:
            is_new = change.before is None or change.moved_from
            events[change.target] = FILE_CREATED if is_new else FILE_CHANGED
        client.announce(events)

        after = {change.target: await client.check(change.target) for change in self._written}
        others = {path: self._before[path].text for path in self._others}
        after |= await self._check_until(others_deadline, others)
        self.skipped_importers = not (
            self._knows_all_importers and after.keys() >= set(self._importers)
        )
        new = await asyncio.to_thread(_compare, self._before, after)
        if client.pushes and not gone:
            await self._drop_late_errors(new, after)
        return new

    async def _drop_late_errors(
        self, new: dict[Path, list[Problem]], after: dict[Path, CheckedText]
    ) -> None:
        """Check the old text again, and take its errors out of `new`.

        Nothing marks a pushed list as complete, and a cold server's first is often empty.
        """
        edited = {change.target for change in self._written if change.before is not None}
        created = {change.target for change in self._written} - edited
        suspects = [path for path, problems in new.items() if problems and path not in created]
        if not (suspects and edited):
            return
        try:
            for path in edited:
                self._client.show(path, self._before[path].text)
            again = {path: await self._client.check(path) for path in (*edited, *suspects)}
        finally:
            self._show_written()
        confirmed = await asyncio.to_thread(_compare, again, {p: after[p] for p in suspects})
        for path, problems in confirmed.items():
            new[path] = list(set(new[path]) & set(problems))

    def _show_written(self) -> None:
        for change in self._written:
            self._client.show(change.target, decode_source(change.after or b""), saved=True)

    def _read(self, paths: Sequence[Path]) -> dict[Path, str]:
        return {path: text for path in paths if (text := self._index.read(path)) is not None}

    async def _check_until(
        self, deadline: float, texts: dict[Path, str]
    ) -> dict[Path, CheckedText]:
        found = {}
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                for path, text in texts.items():
                    if time.monotonic() < deadline:
                        self._client.show(path, text)
                        with suppress(RequestFailed):
                            found[path] = await self._client.check(path)
        return found


def _touched_names(changes: Sequence[FileChange]) -> set[str]:
    """The words on the lines that the changes replace or remove."""
    removed = (
        set((change.before or b"").splitlines()) - set((change.after or b"").splitlines())
        for change in changes
    )
    return identifiers(decode_source(b" ".join(line for lines in removed for line in lines)))


def _compare(
    before: dict[Path, CheckedText], after: dict[Path, CheckedText]
) -> dict[Path, list[Problem]]:
    return {path: new_problems(before[path], checked) for path, checked in after.items()}
