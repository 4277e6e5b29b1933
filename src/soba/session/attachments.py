"""Loading the image files that a user attaches to a task."""

import os
from collections.abc import Iterable

from soba.config.loader import StrPath
from soba.core.errors import ConfigError
from soba.core.images import MAX_IMAGE_BYTES, Image, parse_image
from soba.system.files import resolve_path


def load_images(paths: Iterable[StrPath | bytes]) -> tuple[Image, ...]:
    """Read image files. Raises ConfigError if one is unreadable, unsupported or too large."""
    if isinstance(paths, str):
        raise ConfigError("`images` must be a list of files, not one string.")
    if isinstance(paths, bytes | bytearray | os.PathLike):
        raise ConfigError("`images` must be a list of paths or of bytes, even for one image.")
    return tuple(
        _load(bytes(one) if isinstance(one, bytearray | memoryview) else one) for one in paths
    )


def _load(path: StrPath | bytes) -> Image:
    try:
        if isinstance(path, bytes):
            return parse_image(path)
        with resolve_path(path).open("rb") as file:
            return parse_image(file.read(MAX_IMAGE_BYTES + 1))
    except OSError as error:
        raise ConfigError(f"Cannot read the image {path!s}: {error.strerror}.") from error
    except ValueError as error:
        raise ConfigError(f"{'An image' if isinstance(path, bytes) else path} {error}.") from error
