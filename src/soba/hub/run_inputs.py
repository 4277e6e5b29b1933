"""Moves a new run's images and files out of its request and into the file store.

The stored request has each one's size, kind and digest, which do not depend on how it was sent,
so a retry has the same fingerprint. In the store, each is named by its place in the request.
"""

import contextlib
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from soba.core import input_files
from soba.core.errors import ConfigError
from soba.core.hub_protocol import RunRequest
from soba.core.images import MAX_IMAGE_BYTES
from soba.core.offers import MachineOffers
from soba.core.stored_files import StoredFile
from soba.hub import file_store, placement
from soba.hub.database import Database
from soba.hub.errors import ApiError
from soba.hub.runs import RunRow
from soba.hub.tables import files

_NO_UPLOAD = "There is no such upload. One that no run takes is deleted after a day."


class StagedRequest(Struct, frozen=True):
    """A request with no bytes in it, and the ids of the stored files that it stands for."""

    request: RunRequest
    file_ids: Sequence[str]

    def create(
        self,
        db: sa.Connection,
        app_id: str,
        idempotency_key: str | None,
        hosted: MachineOffers,
        traceparent: str | None,
    ) -> RunRow:
        """Store the run as `placement.create` does, and make the files its own."""
        run = placement.create(db, app_id, self.request, idempotency_key, hosted, traceparent)
        if not self.file_ids:
            return run
        has_inputs = db.scalar(sa.select(files.c.id).filter_by(run_id=run.id).limit(1))
        if has_inputs or not run.has_content:  # a retry, which has brought copies
            file_store.delete_unused(db, app_id, self.file_ids)
            return run
        for number, file_id in enumerate(self.file_ids):
            if _find_upload(db, app_id, file_id, lock=True).run_id:
                message = f"The upload {file_id} is in use, and serves only once. Upload it again."
                raise ApiError(409, "upload_used", message)
            file_store.attach(db, file_id, run.id, "input", str(number))
        return run


@contextlib.asynccontextmanager
async def staged(
    database: Database, app_id: str, request: RunRequest
) -> AsyncIterator[StagedRequest]:
    """Check and store a request's inputs. What was inline is deleted again if the block fails."""
    images, named = request.images or (), request.files or {}
    contents = [*images, *named.values()]
    file_ids: list[str] = []
    inline: list[str] = []
    try:
        input_files.check_names(named)
        input_files.check_image_count(len(images))
        sizes = [await _size(database, app_id, content) for content in contents]
        input_files.check_sizes(dict(zip(named, sizes[len(images) :], strict=True)))
    except ConfigError as error:
        raise ApiError(400, "invalid_request", str(error)) from None
    try:
        stored = []
        for number, (content, size) in enumerate(zip(contents, sizes, strict=True)):
            is_image = number < len(images)
            if is_image and size > MAX_IMAGE_BYTES:
                raise _bad_image(number, f"is over {MAX_IMAGE_BYTES // 10**6} MB")
            if isinstance(content, bytes):
                inline.append(await file_store.save(database, app_id, _once(content), size))
            file_ids.append(inline[-1] if isinstance(content, bytes) else content.id)
            stored.append(await _describe(database, file_ids[-1]))
            if is_image and stored[-1].kind != "image":
                raise _bad_image(number, "is not a PNG, JPEG, GIF or WebP image")
        request = replace(
            request,
            images=tuple(stored[: len(images)]) or None,
            files=dict(zip(named, stored[len(images) :], strict=True)) or None,
        )
        yield StagedRequest(request, file_ids)
    except BaseException:
        if inline:
            database.run_in_background(file_store.delete_unused, app_id, inline)
        raise


async def read_input(database: Database, run_id: str, number: int) -> AsyncGenerator[bytes, None]:
    """Yield the bytes of one of a run's inputs, by its place in the request."""
    file = await database.run_with_retry(file_store.find, run_id, "input", str(number))
    async for chunk in file_store.read(database, file.id):
        yield chunk


def _bad_image(number: int, problem: str) -> ApiError:
    return ApiError(400, "invalid_request", f"`images[{number}]` {problem}.")


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data


async def _size(database: Database, app_id: str, content: bytes | StoredFile) -> int:
    if isinstance(content, bytes):
        return len(content)
    return int((await database.run(_find_upload, app_id, content.id)).size)


async def _describe(database: Database, file_id: str) -> StoredFile:
    digest, size, kind = hashlib.sha256(), 0, None
    async for chunk in file_store.read(database, file_id):
        kind = kind or input_files.file_kind(chunk)
        digest.update(chunk)
        size += len(chunk)
    return StoredFile(size=size, kind=kind or "text", sha256=digest.hexdigest())


def _find_upload(
    db: sa.Connection, app_id: str, file_id: str, *, lock: bool = False
) -> sa.Row[Any]:
    query = files.select().filter_by(id=file_id, app_id=app_id).where(files.c.size.is_not(None))
    found = "\0" not in file_id and db.execute(query.with_for_update() if lock else query).first()
    if not found:
        raise ApiError(400, "invalid_request", _NO_UPLOAD)
    return found
