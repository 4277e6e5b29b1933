"""Takes the files that a run has kept from its machine, and serves them to its app.

A machine first sends a `KeptFileList`, and then exactly the files in it. In the file store, the
list is named after the attempt, and each file `ATTEMPT/PATH`.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

import msgspec
import sqlalchemy as sa
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Send

from soba.core import kept_files
from soba.core.hub_protocol import Count, Name
from soba.core.kept_files import KeptFileError, KeptFileList
from soba.core.results import Result
from soba.hub import file_store, machines, runs
from soba.hub.database import Database
from soba.hub.errors import ApiError, not_found
from soba.hub.http import (
    authenticate_request,
    bearer_token,
    get_hub,
    json_response,
    read_json,
    validate,
)
from soba.hub.runs import RunRow
from soba.hub.tables import files

_MAX_LIST_BYTES = 10 << 20
_IDLE_SECONDS = 60
_STATUSES = {"invalid_path": 400, "run_not_finished": 409, "expired": 410}
# What a run wrote is not to be trusted, and the hub's own pages share this origin.
_DOWNLOAD_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "Cache-Control": "no-store",
}

_FileRow = sa.Row[Any]


class _Download(StreamingResponse):
    """A file's response, which is left unfinished if the file is deleted while it is being sent.

    The server then closes the connection, so no client takes a part for the whole.
    """

    async def stream_response(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        left = int(self.headers["content-length"])
        async for chunk in self.body_iterator:
            left -= len(chunk)
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        if not left:
            await send({"type": "http.response.body"})


async def download_file(request: Request) -> Response:
    """A file that a run with `keep_files` changed, as it was when the run ended."""
    hub, caller = get_hub(request), await authenticate_request(request)
    run_id = validate(request.path_params["id"], Name, "`id`")
    run = await hub.db.run(runs.find, run_id, caller.app_id)
    try:
        path = kept_files.parse_path(request.path_params["path"])
        file = await _find_kept(hub.db, run, path)
    except KeptFileError as error:
        raise ApiError(_STATUSES.get(error.code, 404), error.code, str(error)) from None
    name = quote(path.rpartition("/")[2], safe="")
    headers = _DOWNLOAD_HEADERS | {
        "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
        "Content-Length": str(file.size),
    }
    content = file_store.read(hub.db, file.id)
    return _Download(content, 200, headers, "application/octet-stream")


async def _find_kept(database: Database, run: RunRow, path: str) -> _FileRow:
    """Return a kept file's row. Raises KeptFileError with the reason that there is none."""
    _require_content(run)
    if run.result and (file := await database.run(_find, run, f"{run.attempt}/{path}")):
        return file
    listed = await _load_list(database, run)
    # Retention may have deleted the files since the row was read.
    _require_content(await database.run(runs.find, run.id))
    if not listed and not await database.run(_keeps_files, run):
        raise kept_files.not_kept_error()
    if not run.result:
        raise KeptFileError("The run has not ended yet.", "run_not_finished")
    result = msgspec.json.decode(run.result, type=Result)
    if listed:
        listed.require(path, result.changed)
    elif run.machine_id == machines.HOSTED or (result.receipt_complete and not result.changed):
        KeptFileList().require(path, ())
    if not result.receipt_complete:
        hope = " They may still arrive, if it comes back." if run.awaits_receipt else ""
        message = f"The run's machine was lost before it delivered the files.{hope}"
        raise KeptFileError(message, "machine_lost")
    raise KeptFileError(f"The run's machine did not deliver {path!r}.", "file_not_delivered")


def _require_content(run: RunRow) -> None:
    if not run.has_content:
        raise KeptFileError("The run's content has been deleted.", "expired")


async def _upload_list(request: Request) -> Response:
    """Take an attempt's `KeptFileList`, and answer with the paths that have yet to arrive."""
    database, run = get_hub(request).db, await _authorize_upload(request)
    sent = await read_json(request, KeptFileList, _MAX_LIST_BYTES)
    if not all(map(kept_files.is_valid_path, (*sent.sizes, *sent.omitted))):
        raise ApiError(400, "invalid_path", "The list has a path that is not valid.")
    sizes = sent.sizes.values()
    if max(sizes, default=0) > kept_files.MAX_FILE_BYTES or sum(sizes) > kept_files.MAX_TOTAL_BYTES:
        raise ApiError(413, "request_too_large", "The files are over the limits.")
    if not await database.run(_keeps_files, run):
        raise ApiError(409, "files_not_kept", str(kept_files.not_kept_error()))
    if not await database.run(_find, run, str(run.attempt)):
        content = _in_one_piece(msgspec.json.encode(sent))
        file_id = await file_store.save(database, run.app_id, content, _MAX_LIST_BYTES)
        await _attach(database, run, file_id, str(run.attempt))
    listed = await _load_list(database, run) or KeptFileList()
    query = sa.select(files.c.name).filter_by(run_id=run.id, role="output")
    stored = await database.run(lambda db: set(db.scalars(query)))
    return json_response([path for path in listed.sizes if f"{run.attempt}/{path}" not in stored])


async def _upload_file(request: Request) -> Response:
    """Take one of the files in an attempt's list, as a stream."""
    database, run = get_hub(request).db, await _authorize_upload(request)
    path, listed = request.query_params.get("path", ""), await _load_list(database, run)
    if not listed or path not in listed.sizes:
        raise not_found("file in the run's list")
    size, name = listed.sizes[path], f"{run.attempt}/{path}"
    if request.headers.get("content-length") != str(size):
        raise ApiError(400, "invalid_request", f"The list gives this file {size:,} bytes.")
    if not await database.run(_find, run, name):
        file_id = await file_store.save(database, run.app_id, _body(request), size)
        await _attach(database, run, file_id, name)
    return Response(status_code=204)


async def _authorize_upload(request: Request) -> RunRow:
    """Return the run of an upload, failing unless this machine's attempt may still add files."""
    database = get_hub(request).db
    if not (machine := await database.run(machines.find_by_token, bearer_token(request))):
        raise ApiError(401, "invalid_token", "The machine's token is missing, wrong or revoked.")
    attempt = validate(request.path_params["attempt"], Count, "`attempt`")
    run = await database.run(runs.find, validate(request.path_params["id"], Name, "`id`"))
    if not _takes_files(run, machine.id, attempt):
        raise not_found("run")
    return run


def _takes_files(run: RunRow, machine_id: str, attempt: int) -> bool:
    is_open = run.dispatched and run.has_content and (run.finished is None or run.awaits_receipt)
    return bool(is_open) and (run.machine_id, run.attempt) == (machine_id, attempt)


async def _attach(database: Database, run: RunRow, file_id: str, name: str) -> None:
    """Make a saved file the run's. The first upload of a name counts, and any other is deleted."""

    def attach(db: sa.Connection) -> bool:
        # The run may have ended, moved or been erased during the upload.
        now = runs.find_and_lock(db, run.id)
        is_open = bool(now and _takes_files(now, run.machine_id, run.attempt))
        if is_open and not _find(db, run, name):
            if name == str(run.attempt):  # the list comes first, so these are an earlier attempt's
                file_store.delete(db, (files.c.run_id == run.id) & (files.c.role == "output"))
            file_store.attach(db, file_id, run.id, "output", name)
        else:
            file_store.delete(db, (files.c.id == file_id) & files.c.run_id.is_(None))
        return is_open

    if not await database.run(attach):
        raise not_found("run")


def _find(db: sa.Connection, run: RunRow, name: str) -> _FileRow | None:
    try:
        return file_store.find(db, run.id, "output", name)
    except ApiError:
        return None


def _keeps_files(db: sa.Connection, run: RunRow) -> bool:
    request = runs.load_request(db, run)
    return bool(request and request.keep_files)


async def _load_list(database: Database, run: RunRow) -> KeptFileList | None:
    if not (file := await database.run(_find, run, str(run.attempt))):
        return None
    data = b"".join([chunk async for chunk in file_store.read(database, file.id)])
    # It is cut short if the run's content has just been deleted.
    return msgspec.json.decode(data, type=KeptFileList) if len(data) == file.size else None


async def _in_one_piece(data: bytes) -> AsyncIterator[bytes]:
    yield data


async def _body(request: Request) -> AsyncIterator[bytes]:
    """Yield a request's body, failing with 408 if it stalls, as when its machine sleeps."""
    chunks = request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks, b""), _IDLE_SECONDS):
            yield chunk
    except TimeoutError:
        raise ApiError(408, "request_timeout", "The upload has stalled.") from None


_ATTEMPT = "/v1/worker/runs/{id}/attempts/{attempt}"
WORKER_ROUTES = (
    Route(f"{_ATTEMPT}/file-list", _upload_list, methods=["PUT"]),
    Route(f"{_ATTEMPT}/file", _upload_file, methods=["PUT"]),
)
"""Part of the protocol between a hub and its workers, and not of the API for apps."""
