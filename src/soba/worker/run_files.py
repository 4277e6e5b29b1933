"""Getting a run's images and files from its hub."""

import contextlib
from collections.abc import AsyncIterator

from soba.core.hub_protocol import StartRun
from soba.core.images import Image
from soba.core.input_files import InputFile
from soba.worker.grants import Grant


@contextlib.asynccontextmanager
async def fetch_attachments(
    grant: Grant, start: StartRun
) -> AsyncIterator[tuple[tuple[Image, ...], tuple[InputFile, ...]]]:
    """Give the run's images and files, for the length of the block. Raises SobaError."""
    yield (), ()
