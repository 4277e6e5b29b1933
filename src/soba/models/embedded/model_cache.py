"""How downloaded models lie on disk.

A model has one folder. Unfinished work stays in its `download/`, and a file moves up only once it
is whole and checked, so a model is ready exactly when all of its files are there.
"""

import os
import shutil
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from soba.core.errors import ModelError
from soba.models.embedded.names import DEFAULT_MODEL


class PinnedFile(Struct, frozen=True):
    path: str
    """Within the repository."""
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name


class Pin(Struct, frozen=True):
    """Exactly which bytes make up a model."""

    repo: str
    revision: str
    files: tuple[PinnedFile, ...]
    version: int = 1

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class ModelCache:
    """The place of the model `name` in `models`."""

    def __init__(self, models: Path, name: str) -> None:
        self.name = name
        self.folder = models / quote(name, safe="")
        self.unfinished = self.folder / "download"
        self.lock = self.folder / "lock"
        self.converted = self.folder / f"{DEFAULT_MODEL}-Q4_0.gguf"
        self._pin = self.folder / "pin.json"

    def pin(self) -> Pin | None:
        try:
            return msgspec.json.decode(self._pin.read_bytes(), type=Pin)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            message = f"{self._pin} is damaged ({error}). Delete it to pin the model afresh."
            raise ModelError("download", message) from error

    def record(self, pin: Pin) -> None:
        draft = self.unfinished / self._pin.name
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(pin)) + b"\n")
        self.publish(draft)

    def files(self) -> list[Path]:
        """The model's GGUF files, the first part first, or none unless all are ready."""
        if self.name == DEFAULT_MODEL:
            paths = [self.converted]
        else:
            pin = self.pin()
            paths = [self.folder / file.name for file in pin.files] if pin else []
        return paths if all(path.is_file() for path in paths) else []

    def publish(self, draft: Path) -> None:
        """Move a finished file up. It is synced first, or a power cut could leave it hollow."""
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(self.folder / draft.name)

    def clear_unfinished(self) -> None:
        shutil.rmtree(self.unfinished, ignore_errors=True)


def downloaded(folder: Path) -> list[str]:
    """The names of the models in `folder` that can run with no network."""
    names = sorted(unquote(entry.name) for entry in folder.glob("*"))
    return [name for name in names if _is_ready(ModelCache(folder, name))]


def _is_ready(shelf: ModelCache) -> bool:
    try:
        return bool(shelf.files())
    except (ModelError, OSError):
        return False
