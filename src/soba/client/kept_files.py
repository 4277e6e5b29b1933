"""Letting the result of a hub's run read the run's files from that hub."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx2
from msgspec.structs import replace

from soba.client.backoff import Backoff
from soba.core.kept_files import KeptFileError, not_kept_error
from soba.core.results import Result, set_file_reader

_RETRY_SECONDS = 30

Connect = Callable[[], httpx2.AsyncClient]
"""Makes a client that has a hub's address and an app's key."""


def with_hub_files(result: Result, run_id: str, connect: Connect) -> Result:
    """Return `result` with its `run_id`, and with a `read_file` that downloads from the hub.

    Each read opens a client of its own, so it outlives any session. Call this last, as
    `msgspec.structs.replace` makes a result that cannot read.
    """

    def download(path: str) -> bytes:
        return asyncio.run(_download(connect, f"/v1/runs/{run_id}/files/{quote(path)}"))

    def read(path: str) -> bytes:
        if not run_id:
            raise KeptFileError("The run never started, so it changed nothing.", "file_unchanged")
        # A thread of its own, as the caller's may have an event loop.
        thread = ThreadPoolExecutor(1)
        try:
            return thread.submit(download, path).result()
        finally:
            thread.shutdown(wait=False)

    set_file_reader(result := replace(result, run_id=run_id), read)
    return result


async def _download(connect: Connect, route: str) -> bytes:
    async with connect() as http:
        backoff = Backoff(http, _RETRY_SECONDS)
        while True:
            try:
                response = await http.get(route)
            except httpx2.HTTPError as error:
                await backoff.after_connection_error(error)
                continue
            if response.is_success:
                return response.content
            if response.status_code in (400, 404, 409, 410):
                _raise_reason(response)
            await backoff.after_error_response(response)


def _raise_reason(response: httpx2.Response) -> None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        error = response.json()["error"]
        if error["message"] == "Not Found.":  # an older hub, which refuses `keep_files`
            raise not_kept_error()
        raise KeptFileError(str(error["message"]), str(error["code"]))
