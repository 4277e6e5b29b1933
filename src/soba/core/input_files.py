"""The files that an app gives a run."""

from pathlib import Path

from msgspec import Struct


class InputFile(Struct, frozen=True):
    """A file's name in the run's folder, and its bytes or where to read them."""

    name: str
    content: bytes | Path
