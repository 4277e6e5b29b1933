"""The folder that holds the copies of one run's changed files, and their list."""

import shutil
import time
import weakref
from contextlib import suppress
from pathlib import Path

import msgspec

from soba.core.kept_files import KeptFileError, KeptFileList

KEPT_DAYS = 7
_LIST_NAME = "list.json"


def copy_path(folder: Path, number: int) -> Path:
    """Where the copy of a file is, given its place in `KeptFileList.sizes`."""
    return folder / str(number)


def save_list(folder: Path, listed: KeptFileList) -> None:
    """Write the list of a folder's copies. Raises OSError."""
    (folder / _LIST_NAME).write_bytes(msgspec.json.encode(listed))


def load_list(folder: Path) -> KeptFileList:
    """Read what `save_list` wrote. Raises OSError or ValueError."""
    return msgspec.json.decode((folder / _LIST_NAME).read_bytes(), type=KeptFileList)


def delete_expired(parent: Path) -> None:
    """Delete the runs' folders that are too old, such as those that a killed program left."""
    oldest = time.time() - KEPT_DAYS * 86_400
    for folder in parent.glob("*"):
        with suppress(OSError):
            if folder.lstat().st_mtime < oldest:
                shutil.rmtree(folder)


class KeptFolder:
    """Reads a local run's kept files, which are deleted with this object or at exit."""

    def __init__(self, folder: Path, listed: KeptFileList, changed: tuple[str, ...]) -> None:
        self.folder = folder
        self._listed, self._changed = listed, changed
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    def __call__(self, path: str) -> bytes:
        """Return the content of a kept file. Raises KeptFileError."""
        self._listed.require(path, self._changed)
        try:
            return copy_path(self.folder, list(self._listed.sizes).index(path)).read_bytes()
        except FileNotFoundError:
            message = f"The run's files have been deleted. They are kept for {KEPT_DAYS} days."
            raise KeptFileError(message, "expired") from None
        except OSError as error:
            message = f"Cannot read the copy of {path!r} in {self.folder}: {error.strerror}."
            raise KeptFileError(message, "storage") from error
