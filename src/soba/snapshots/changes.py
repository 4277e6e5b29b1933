"""A set of changes to files and folders: what one step did, or all the steps of a run."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from soba.core.text import replace_surrogates
from soba.snapshots.snapshot import (
    MAX_FILE_BYTES,
    UNKNOWN_ATTRIBUTES,
    Attributes,
    FileVersion,
    blob_of,
    folders_above,
    is_unstored,
    unstored_version,
)

Reason = Literal[
    "",
    "ignored",
    "cache",
    "large",
    "unreadable",
    "changing",
    "concurrent",
    "repository",
    "moved_in",
    "outside",
    "unknown",
]
"""Why a change to a file cannot be undone. It is empty if it can."""

SIZE_LIMIT = f"{MAX_FILE_BYTES >> 20} MiB"
_REASON_TEXTS: dict[Reason, str] = {
    "ignored": "ignored by git",
    "cache": "a cache",
    "large": f"over {SIZE_LIMIT}",
    "unreadable": "unreadable",
    "changing": "written while it was being read",
    "concurrent": "changed by another program or session",
    "repository": "git's own data",
    "moved_in": "moved from a place that no snapshot covers",
    "outside": "not in the workspace's own files",
}
_MAX_NAMES_SHOWN = 10


class FileChange(Struct, frozen=True, omit_defaults=True):
    """One file before and after. A folder that snapshots do not enter counts as a file."""

    before: FileVersion
    after: FileVersion
    before_attributes: Attributes = UNKNOWN_ATTRIBUTES
    after_attributes: Attributes = UNKNOWN_ATTRIBUTES
    shared: bool = False
    """Whether something other than the run may have edited the file too."""
    omitted: Reason = ""
    too_large: bool = False
    """Whether the version in `after` is over the size limit."""

    @classmethod
    def unmeasured(cls, reason: Reason) -> "FileChange":
        """A change of which neither version is known."""
        return cls(unstored_version(0), unstored_version(1), omitted=reason)

    @property
    def is_void(self) -> bool:
        """Whether the file ended as it began."""
        attributes = {self.before_attributes, self.after_attributes} - {UNKNOWN_ATTRIBUTES}
        return self.before == self.after and (bool(self.omitted) or len(attributes) < 2)

    @property
    def is_reported(self) -> bool:
        """Whether it belongs in the run's receipt."""
        return self.omitted not in ("cache", "concurrent")

    def followed_by(self, later: "FileChange") -> "FileChange":
        """Combine it with the next change to the same file."""
        edited_between = self.after != later.before or later.omitted in ("changing", "concurrent")
        if not self.is_reported and later.is_reported:
            return replace(later, shared=later.shared or self.omitted == "concurrent")
        return replace(
            later,
            before=self.before,
            before_attributes=self.before_attributes,
            shared=self.shared or later.shared or edited_between,
            omitted=self.omitted,
        )


class FolderChange(Struct, frozen=True, omit_defaults=True):
    """One folder's attributes before and after. They are None where there is no folder."""

    before: Attributes | None
    after: Attributes | None
    shared: bool = False
    """Whether something other than the run may have made the change."""


class ChangeSet(Struct, kw_only=True):
    """Changes by relative path."""

    files: dict[str, FileChange] = {}
    # Version 1 of a record has other data under `folders`, and must see that this is a newer one.
    folders: dict[str, FolderChange] = field(default_factory=dict, name="directories")

    @property
    def restorable(self) -> dict[str, FileChange]:
        """The changes that can be undone from stored versions."""
        return {path: change for path, change in self.files.items() if not change.omitted}

    @property
    def moves(self) -> dict[str, str]:
        """The earlier path of each unstored file or folder that was only moved, by its new path."""
        own = {path: c for path, c in self.files.items() if c.omitted not in ("", "concurrent")}
        gone = {c.before: path for path, c in own.items() if is_unstored(c.before) and not c.after}
        return {path: gone[c.after] for path, c in own.items() if not c.before and c.after in gone}

    @property
    def left(self) -> dict[str, Reason]:
        """The paths that an undo leaves as they are, with the reason for each."""
        moves = self.moves
        moved = {*moves, *moves.values()}
        omitted = {path: c.omitted for path, c in self.files.items() if path not in moved}
        return {path: reason for path, reason in omitted.items() if reason not in ("", "cache")}

    def blobs(self) -> set[bytes]:
        """The hash of each stored version that an undo or a diff needs."""
        versions = (v for c in self.restorable.values() for v in (c.before, c.after))
        return set(filter(None, map(blob_of, versions)))

    def add(self, step: "ChangeSet") -> None:
        """Merge in the changes that came next."""
        for path, change in step.files.items():
            earlier = self.files.pop(path, None)
            if not (merged := earlier.followed_by(change) if earlier else change).is_void:
                self.files[path] = merged
        for path, folder in step.folders.items():
            first = self.folders.pop(path, folder)
            if first.before != folder.after:
                shared = first.shared or folder.shared
                self.folders[path] = FolderChange(first.before, folder.after, shared)

    def restricted_to(self, paths: Collection[str]) -> "ChangeSet":
        """Return only the changes to these files, and to the folders that hold them."""
        files = {path: change for path, change in self.files.items() if path in paths}
        above = folders_above(files)
        return ChangeSet(files=files, folders={p: c for p, c in self.folders.items() if p in above})

    def as_shared(self) -> "ChangeSet":
        """Return the changes, marked as possibly someone else's."""
        files = {path: replace(change, shared=True) for path, change in self.files.items()}
        above = folders_above(files)  # which go with their files
        folders = {p: replace(c, shared=p not in above) for p, c in self.folders.items()}
        return ChangeSet(files=files, folders=folders)


def describe_left(left: Mapping[str, Reason]) -> str:
    """List paths that cannot be restored, grouped by reason: `a, b (ignored by git); c (…)`."""
    groups: dict[Reason, list[str]] = {}
    for path, reason in sorted(left.items()):
        groups.setdefault(reason, []).append(path)
    return "; ".join(
        format_names(paths) + (f" ({_REASON_TEXTS[reason]})" if reason in _REASON_TEXTS else "")
        for reason, paths in groups.items()
    )


def format_names(paths: Iterable[str]) -> str:
    """List the first few paths, and count the rest."""
    names = list(paths)
    more = f", and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
    return replace_surrogates(", ".join(names[:_MAX_NAMES_SHOWN]) + more)
