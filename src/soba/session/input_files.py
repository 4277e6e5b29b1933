"""Checking the files that an app passes to a run."""

import os
from collections.abc import Mapping
from pathlib import Path

from soba.core.input_files import InputFile

FileContent = bytes | os.PathLike[str]


def load_files(files: Mapping[str, FileContent]) -> tuple[InputFile, ...]:
    """Check the names and sizes of `files`. Raises ConfigError."""
    return tuple(
        InputFile(name, content if isinstance(content, bytes) else Path(content))
        for name, content in files.items()
    )
