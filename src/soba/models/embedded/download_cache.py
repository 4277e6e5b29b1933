"""The on-disk cache of downloaded models.

Each model has one folder. Unfinished files stay in its `download/`, and move up only once they are
complete and verified, so a model is ready exactly when all of its files are there.
"""

import os
import shutil
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from soba.core.errors import ModelError
from soba.models.embedded.model_source import DEFAULT_MODEL


class PinnedModelFile(Struct, frozen=True):
    """One file of a model, with the size and checksum that it must have."""

    path: str
    """The path within the repository."""
    size: int
    sha256: str

    @property
    def name(self) -> str:
        """The file's base name, under which it is stored locally."""
        return PurePosixPath(self.path).name


class PinnedModelRevision(Struct, frozen=True):
    """The exact repository, revision and files that make up a model, saved as `pin.json`."""

    repo: str
    revision: str
    files: tuple[PinnedModelFile, ...]
    version: int = 1

    @property
    def size(self) -> int:
        """The total size of the files, in bytes."""
        return sum(file.size for file in self.files)


class ModelDownloadCache:
    """The cache folder of the model `name`, inside the folder `models`."""

    def __init__(self, models: Path, name: str) -> None:
        self.name = name
        self.folder = models / quote(name, safe="")
        self.staging = self.folder / "download"
        self.lock = self.folder / "lock"
        self.converted = self.folder / f"{DEFAULT_MODEL}-Q4_0.gguf"
        self._pin = self.folder / "pin.json"

    def pin(self) -> PinnedModelRevision | None:
        """Read the saved pin, or return None if there is none. Raises ModelError if damaged."""
        try:
            return msgspec.json.decode(self._pin.read_bytes(), type=PinnedModelRevision)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            message = f"{self._pin} is damaged ({error}). Delete it to pin the model afresh."
            raise ModelError("download", message) from error

    def save_pin(self, pin: PinnedModelRevision) -> None:
        """Write `pin.json` atomically."""
        staged = self.staging / self._pin.name
        staged.write_bytes(msgspec.json.format(msgspec.json.encode(pin)) + b"\n")
        self.publish(staged)

    def files(self) -> list[Path]:
        """The model's GGUF files, the first part first, or none unless all are ready."""
        if self.name == DEFAULT_MODEL:
            paths = [self.converted]
        else:
            pin = self.pin()
            paths = [self.folder / file.name for file in pin.files] if pin else []
        return paths if all(path.is_file() for path in paths) else []

    def publish(self, staged: Path) -> None:
        """Move a finished file from staging into the model's folder.

        It is synced first, or a power cut could leave the file in place without its data.
        """
        with staged.open("rb") as file:
            os.fsync(file.fileno())
        staged.replace(self.folder / staged.name)

    def clear_staging(self) -> None:
        """Delete partial downloads and the inputs of a conversion."""
        shutil.rmtree(self.staging, ignore_errors=True)


def downloaded(folder: Path) -> list[str]:
    """The names of the models in `folder` that can run with no network."""
    names = sorted(unquote(entry.name) for entry in folder.glob("*"))
    return [name for name in names if _is_ready(ModelDownloadCache(folder, name))]


def _is_ready(cache: ModelDownloadCache) -> bool:
    try:
        return bool(cache.files())
    except (ModelError, OSError):
        return False
