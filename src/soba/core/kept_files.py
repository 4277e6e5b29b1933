"""The files that are kept from a run: their limits, their list, and why one cannot be read."""

import os
import re
from collections.abc import Collection
from typing import Annotated, Literal

from msgspec import Meta, Struct

from soba.core.errors import SobaError

MAX_FILES = 1000
MAX_FILE_BYTES = 64 << 20
MAX_TOTAL_BYTES = 256 << 20
MAX_PATH_LENGTH = 1024

Omission = Literal[
    "deleted", "too_large", "too_many", "not_regular", "not_own", "secret", "unknown", "storage"
]
"""Why a file that the run changed was not kept."""

_OMISSIONS: dict[str, tuple[str, str]] = {
    "deleted": ("file_deleted", "the run deleted it"),
    "too_large": ("file_too_large", f"it is over {MAX_FILE_BYTES >> 20} MiB"),
    "too_many": (
        "too_many_files",
        f"a run keeps at most {MAX_FILES:,} files, and {MAX_TOTAL_BYTES >> 20} MiB in all",
    ),
    "not_regular": ("file_withheld", "it is a link, a folder or a special file"),
    "not_own": ("file_withheld", "something other than the run has changed it"),
    "secret": ("file_withheld", "it holds an API key"),
    "unknown": ("file_unknown", "Soba could not tell what the run did to it"),
    "storage": ("file_unknown", "the machine could not copy it"),
}
_UNSAFE_CHARACTER = re.compile("[\x00-\x1f\ud800-\udfff]")


class KeptFileError(SobaError):
    """A file cannot be read from a run. `code` says why."""

    def __init__(self, message: str, code: str = "error") -> None:
        super().__init__(message)
        self.code = code


class KeptFileList(Struct, frozen=True):
    """What became of the files that a run changed, by relative path."""

    sizes: Annotated[dict[str, Annotated[int, Meta(ge=0)]], Meta(max_length=MAX_FILES)] = {}
    """The files that were kept."""
    omitted: Annotated[dict[str, str], Meta(max_length=MAX_FILES)] = {}
    """The `Omission` of each other file. Any that does not fit here counts as `too_many`."""

    def require(self, path: str, changed: Collection[str]) -> None:
        """Raise KeptFileError unless `path` was kept. `changed` is from the run's result."""
        if path in self.sizes:
            return
        if path in self.omitted or path in changed:
            reason = self.omitted.get(path, "too_many")
        elif any(path.startswith(f"{folder}/") for folder in changed) and self._is_full():
            reason = "too_many"
        elif "." in changed:  # some of the run's steps could not be measured
            reason = "unknown"
        else:
            raise KeptFileError(
                f"The run did not change {path!r}, or did so only where Soba does not look, such "
                "as in a folder that git ignores.",
                "file_unchanged",
            )
        code, why = _OMISSIONS.get(reason, _OMISSIONS["unknown"])
        raise KeptFileError(f"{path!r} was not kept: {why}.", code)

    def _is_full(self) -> bool:
        return len(self.omitted) >= MAX_FILES


def is_valid_path(path: str) -> bool:
    """Whether `path` is relative and in its shortest form, and can be part of a URL."""
    parts = set(path.split("/"))
    is_plain = len(path) <= MAX_PATH_LENGTH and not _UNSAFE_CHARACTER.search(path)
    return is_plain and parts.isdisjoint(("", ".", ".."))


def parse_path(path: str | os.PathLike[str]) -> str:
    """Return a path from an app as a `KeptFileList` has it. Raises KeptFileError."""
    if not is_valid_path(name := os.fsdecode(path).removeprefix("./")):
        raise KeptFileError(
            f"{name[:200]!r} is not a file's path as in `changed`: it must be relative to the "
            f"run's folder, with no `..`, no control character and at most {MAX_PATH_LENGTH:,} "
            "characters.",
            "invalid_path",
        )
    return name


def not_kept_error() -> KeptFileError:
    """The error for any file of a run that did not set `keep_files`."""
    return KeptFileError("The run kept no files, as it did not set `keep_files`.", "files_not_kept")
