"""Getting a run's images and files from its hub."""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator

from soba.config.home import find_home
from soba.core.hub_protocol import StartRun
from soba.engine.remote.input_downloads import Attachments, download_inputs
from soba.system.http import httpx_proxy_options
from soba.worker.grants import Grant, worker_folder

_RETRY_SECONDS = 120
_SILENCE_SECONDS = 30


@contextlib.asynccontextmanager
async def fetch_attachments(grant: Grant, start: StartRun) -> AsyncIterator[Attachments]:
    """Give the run's images and files, for the length of the block. Raises SobaError."""
    read = functools.partial(_read_input, grant, start.run)
    # The worker's own folder is closed to every run, and unlike /tmp is never in memory.
    parent = worker_folder(find_home()) / grant.id
    async with download_inputs(start.request, read, parent) as attachments:
        yield attachments


async def _read_input(grant: Grant, run_id: str, number: int) -> AsyncGenerator[bytes | None, None]:
    import httpx2

    from soba.client.backoff import Backoff

    options = httpx_proxy_options(grant.hub)
    options.setdefault("verify", grant.hub.startswith("https://") or "proxy" in options)
    headers = {"Authorization": f"Bearer {grant.token}", "Accept-Encoding": "identity"}
    async with httpx2.AsyncClient(
        base_url=grant.hub, headers=headers, timeout=_SILENCE_SECONDS, **options
    ) as http:
        backoff = None  # its time counts from the first failure, as a download can take long
        while True:
            try:
                async with http.stream("GET", f"/v1/runs/{run_id}/inputs/{number}") as response:
                    if response.is_success:
                        async for chunk in response.aiter_raw():
                            yield chunk
                        return
                    # An error's body is not read, as nothing bounds its size.
                    refusal = httpx2.Response(response.status_code)
                backoff = backoff or Backoff(http, _RETRY_SECONDS)
                await backoff.after_error_response(refusal)
            except httpx2.HTTPError as error:
                backoff = backoff or Backoff(http, _RETRY_SECONDS)
                await backoff.after_connection_error(error)
                yield None
