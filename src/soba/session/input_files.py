"""Checking the files that an app passes to a run."""

import os
import stat
from collections.abc import Mapping

from soba.core.errors import ConfigError
from soba.core.input_files import InputFile, check_names, check_sizes
from soba.system.files import resolve_path

FileContent = bytes | os.PathLike[str]


def load_files(files: Mapping[str, FileContent]) -> tuple[InputFile, ...]:
    """Check the names and sizes of `files`. No path is read yet. Raises ConfigError."""
    if not isinstance(files, Mapping):
        raise ConfigError('`files` must map names to bytes or paths: {"invoice.pdf": data}.')
    check_names(files)
    try:
        loaded = tuple(_load(name, content) for name, content in files.items())
        check_sizes({file.name: file.size for file in loaded})
    except OSError as error:
        raise ConfigError(f"Cannot read the file {error.filename}: {error.strerror}.") from error
    return loaded


def _load(name: str, content: object) -> InputFile:
    if isinstance(content, bytes | bytearray | memoryview):
        return InputFile(name, bytes(content))
    if not isinstance(content, os.PathLike):
        # A string could be either, and taking a user's text for a path would leak a file.
        raise ConfigError(
            f"The content of {name} must be bytes or a pathlib.Path, "
            f"not {type(content).__name__}. For text, pass text.encode()."
        )
    path = resolve_path(content)
    if not stat.S_ISREG(path.stat().st_mode):
        raise ConfigError(f"Cannot read the file {path}: it is not a regular file.")
    path.open("rb").close()
    return InputFile(name, path)
