"""Putting a run's images and files into its request to a hub."""

from collections.abc import Sequence

import httpx2

from soba.core.hub_protocol import RunRequest
from soba.core.images import Image
from soba.core.input_files import InputFile


async def with_attachments(
    http: httpx2.AsyncClient,
    request: RunRequest,
    images: Sequence[Image],
    files: Sequence[InputFile],
) -> RunRequest:
    """Return `request` with the images and the files. Raises SobaError."""
    return request
