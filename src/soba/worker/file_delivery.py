"""Uploading the files that a run has kept to its hub."""

import asyncio
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import httpx2
import msgspec

from soba.core.errors import SobaError
from soba.core.kept_files import KeptFileList
from soba.store import kept_files
from soba.system.http import httpx_proxy_options, is_loopback
from soba.worker.grants import Grant

_CHUNK_BYTES = 256 << 10
_MAX_FAILURES = 20
"""In a row, while connected: about three minutes. The run's end must not wait for ever."""
_MAX_BACKOFF_SECONDS = 15
_TIMEOUT = httpx2.Timeout(60, connect=10)


class FileDelivery:
    """Uploads one attempt's kept files, however often the connection or the hub fails.

    The hub has no say in what is sent, beyond which of the kept files it still lacks.
    """

    def __init__(
        self, grant: Grant, run_id: str, attempt: int, folder: Path, on_done: Callable[[], None]
    ) -> None:
        self._grant, self._folder = grant, folder
        self._route = f"/v1/worker/runs/{run_id}/attempts/{attempt}"
        self._connected = asyncio.Event()
        self._failures = 0
        self.task = asyncio.create_task(self._deliver())
        """Ends when the hub has every file that it is going to get."""
        self.task.add_done_callback(lambda _: on_done())

    def on_connect(self) -> None:
        """Note that the worker has a connection to the hub."""
        self._connected.set()

    def on_disconnect(self) -> None:
        """Wait for a connection, and do not count the outage as a failure."""
        self._connected.clear()
        self._failures = 0

    async def _deliver(self) -> None:
        hub = self._grant.hub
        try:
            listed, options = kept_files.load_list(self._folder), httpx_proxy_options(hub)
        except (OSError, ValueError, SobaError):
            return  # the hub tells the app that the files did not arrive
        options.setdefault("verify", hub.startswith("https://") or not is_loopback(hub))
        headers = {"Authorization": f"Bearer {self._grant.token}"}
        async with httpx2.AsyncClient(
            base_url=hub, headers=headers, timeout=_TIMEOUT, **options
        ) as http:
            while self._failures < _MAX_FAILURES:
                await self._connected.wait()
                try:
                    await self._upload_missing(http, listed)
                    return
                except (httpx2.HTTPError, ValueError):
                    self._failures += 1
                    await asyncio.sleep(min(_MAX_BACKOFF_SECONDS, 0.05 * 2**self._failures))

    async def _upload_missing(self, http: httpx2.AsyncClient, listed: KeptFileList) -> None:
        answer = await http.put(f"{self._route}/file-list", content=msgspec.json.encode(listed))
        if not _is_accepted(answer):
            return
        missing = msgspec.json.decode(answer.content, type=set[str])
        for number, (path, size) in enumerate(listed.sizes.items()):
            copy = kept_files.copy_path(self._folder, number)
            if path in missing and _is_whole(copy, size):
                headers, query = {"Content-Length": str(size)}, {"path": path}
                answer = await http.put(
                    f"{self._route}/file", params=query, headers=headers, content=_chunks(copy)
                )
                if _is_accepted(answer):
                    self._failures = 0


def _is_accepted(answer: httpx2.Response) -> bool:
    """Return False for a refusal, and raise HTTPError if another try may succeed."""
    if answer.status_code in (408, 429) or answer.is_server_error:
        answer.raise_for_status()
    return answer.is_success


def _is_whole(copy: Path, size: int) -> bool:
    """Whether a copy has survived, as it may not after a power cut."""
    return copy.is_file() and copy.stat().st_size == size


async def _chunks(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            yield chunk
