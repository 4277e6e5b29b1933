"""Finding how hooks, such as a formatter, have rewritten the files that the model has changed."""

import itertools
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from soba.core.errors import ToolError
from soba.core.formatting import one_line
from soba.core.markdown import code_block
from soba.core.messages import Message, UserMessage
from soba.policy.permissions import Permissions
from soba.tools.files import disk
from soba.tools.files.diff import unified_diff
from soba.tools.files.seen import SeenFiles

_MAX_FILES = 200
_MAX_DIFF_BYTES = 6000

_State = tuple[disk.FileVersion, bytes]


class WatchedFiles:
    """Some files as they are before hooks run."""

    def __init__(self, paths: Iterable[str], permissions: Permissions, seen: SeenFiles) -> None:
        self._permissions = permissions
        self._seen = seen
        self.known_versions: list[tuple[str, disk.FileVersion]] = []
        """After `describe_changes`, the changed files that the model knows in full."""
        self._before: dict[Path, _State] = {}
        for path in itertools.islice(paths, _MAX_FILES):
            try:
                # The model is shown a diff, so only of what it could read.
                target = permissions.readable(path)
            except ToolError:
                continue
            if state := _load(target):
                self._before[target] = state

    def describe_changes(self, *, hooks_follow_edits: bool) -> str:
        """Return a note for the model on what has changed, and count that as seen by it.

        With `hooks_follow_edits`, an edit may be made on the earlier text, as they will run again.
        """
        parts, room = [], _MAX_DIFF_BYTES
        for target, (version, data) in self._before.items():
            if (after := _load(target)) and after[0] == version:
                continue
            name = one_line(self._permissions.workspace.display(target), 400)
            if not after:
                parts.append(f"[Soba: a hook has removed {name}.]")
                continue
            earlier = data if hooks_follow_edits and len(data) == version.size else None
            if self._seen.record_rewrite(target, version, earlier, after[0]):
                self.known_versions.append((self._permissions.workspace.display(target), after[0]))
            is_whole = max(version.size, after[0].size) <= disk.HEAD_BYTES
            if is_whole and len(diff := unified_diff(name, name, data, after[1])) <= room:
                room -= len(diff)
                heading = f"[Soba: a hook has changed {name}. Base your next edits on this data:]"
                parts += [heading, code_block(diff, "diff")]
            else:
                parts.append(
                    f"[Soba: a hook has changed {name}. Read it again before you edit it.]"
                )
        return "\n".join(parts)


def unchanged_since_hooks(messages: Sequence[Message], permissions: Permissions) -> dict[str, int]:
    """Map each file that is as a Stop hook's note in `messages` left it to its time, in ms."""
    notes = (message for message in messages if isinstance(message, UserMessage))
    times = {}
    for path, version in {
        path: version for note in notes for path, version in note.versions
    }.items():
        with suppress(ToolError, OSError):
            modified = (target := permissions.readable(path)).stat().st_mtime_ns // 1_000_000
            if (state := _load(target)) and state[0] == version:
                times[str(target)] = modified
    return times


def _load(target: Path) -> _State | None:
    try:
        with disk.open_file(target) as file:
            data = file.read(disk.HEAD_BYTES)
            return disk.FileVersion.of(data, os.fstat(file.fileno())), data
    except OSError:
        return None
