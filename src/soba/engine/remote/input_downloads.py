"""Getting the images and files that a request to a hub refers to, for a machine or a hosted run."""

import contextlib
import hashlib
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from pathlib import Path

from soba.core.hub_protocol import RunRequest
from soba.core.images import MAX_IMAGE_BYTES, Image, parse_image
from soba.core.input_files import (
    InputFile,
    InputFilesError,
    check_image_count,
    check_names,
    check_sizes,
    summarize,
)
from soba.core.stored_files import StoredFile

Attachments = tuple[tuple[Image, ...], tuple[InputFile, ...]]
ReadInput = Callable[[int], AsyncGenerator[bytes | None, None]]
"""Yields the bytes of an input, by its place among the images and then the files.

None means that it starts again from the beginning.
"""

_PREFIX = "soba-inputs-"
_STALE_SECONDS = 86_400


@contextlib.asynccontextmanager
async def download_inputs(
    request: RunRequest, read: ReadInput, parent: Path | None = None
) -> AsyncIterator[Attachments]:
    """Give the request's images, and its files in a private folder, for the length of the block.

    Nothing in `request` is trusted. `parent` is by default the temp folder. Raises SobaError.
    """
    images, files = request.images or (), request.files or {}
    if not (images or files):
        yield (), ()
        return
    check_names(files)
    check_sizes({name: summarize(content).size for name, content in files.items()})
    check_image_count(len(images))
    if any(summarize(image).size > MAX_IMAGE_BYTES for image in images):
        raise InputFilesError("An image is too large.")
    with contextlib.ExitStack() as stack:
        try:
            _remove_stale(parent or Path(tempfile.gettempdir()))
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent))
            contents = [
                await _download(content, read, number, Path(folder, str(number)))
                for number, content in enumerate([*images, *files.values()])
            ]
            loaded = tuple(
                parse_image(one if isinstance(one, bytes) else one.read_bytes())
                for one in contents[: len(images)]
            )
        except OSError as error:
            raise InputFilesError(f"Cannot store the run's files: {error.strerror}.") from error
        except ValueError as error:
            raise InputFilesError(f"An image {error}.") from error
        yield loaded, tuple(map(InputFile, files, contents[len(images) :]))


async def _download(
    content: bytes | StoredFile, read: ReadInput, number: int, path: Path
) -> bytes | Path:
    if isinstance(content, bytes):
        return content
    digest = hashlib.sha256()
    with path.open("wb") as file:
        async with contextlib.aclosing(read(number)) as chunks:
            async for chunk in chunks:
                if chunk is None:
                    digest = hashlib.sha256()
                    file.truncate(file.seek(0))
                    continue
                digest.update(chunk)
                file.write(chunk)
                if file.tell() > content.size:
                    break
        if (file.tell(), digest.hexdigest()) != (content.size, content.sha256):
            raise InputFilesError("A file from the hub is not the one that the run was given.")
    return path


def _remove_stale(parent: Path) -> None:
    """Delete what a killed process has left. A run needs its folder only as it starts."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_mtime < time.time() - _STALE_SECONDS:
                shutil.rmtree(folder)
