"""Stores the files that go into and come out of runs, in chunks, so that none is held whole."""

import time
from collections.abc import AsyncIterable, AsyncIterator, Collection
from typing import Any, Literal

import sqlalchemy as sa

from soba.hub import accounts
from soba.hub.database import Database
from soba.hub.errors import ApiError, not_found
from soba.hub.tables import file_chunks, files

Role = Literal["input", "output"]

_CHUNK_BYTES = 1 << 20


async def save(database: Database, app_id: str, data: AsyncIterable[bytes], max_bytes: int) -> str:
    """Store a stream of bytes as a file of no run, and return its id. Fails with 413."""
    file_id, buffer, size, number = accounts.new_id("fil"), bytearray(), 0, 0
    row = files.insert().values(id=file_id, app_id=app_id, created=time.time())
    await database.run(lambda db: db.execute(row))
    try:
        async for part in data:
            if (size := size + len(part)) > max_bytes:
                raise ApiError(413, "request_too_large", f"A file may have {max_bytes:,} bytes.")
            buffer += part
            while len(buffer) >= _CHUNK_BYTES:
                await database.run(_add_chunk, file_id, number, bytes(buffer[:_CHUNK_BYTES]))
                del buffer[:_CHUNK_BYTES]
                number += 1
        await database.run(_add_chunk, file_id, number, bytes(buffer), size)
    except BaseException:
        database.run_in_background(delete, files.c.id == file_id)
        raise
    return file_id


def attach(db: sa.Connection, file_id: str, run_id: str, role: Role, name: str) -> None:
    """Make a saved file one of a run's, in place of any with the same role and name."""
    same = (files.c.run_id == run_id) & (files.c.role == role) & (files.c.name == name)
    delete(db, same & (files.c.id != file_id))
    db.execute(files.update().filter_by(id=file_id).values(run_id=run_id, role=role, name=name))


def find(db: sa.Connection, run_id: str, role: Role, name: str) -> sa.Row[Any]:
    """Return the row of one of a run's files, failing with 404."""
    query = files.select().filter_by(run_id=run_id, role=role, name=name)
    if not (found := db.execute(query).first()):
        raise not_found("file")
    return found


async def read(database: Database, file_id: str) -> AsyncIterator[bytes]:
    """Yield a file's bytes, a chunk at a time."""
    number = 0
    while chunk := await database.run_with_retry(_read_chunk, file_id, number):
        yield chunk
        number += 1


def delete(db: sa.Connection, condition: sa.ColumnElement[bool]) -> None:
    """Delete the files that meet a condition on the table `files`."""
    ids = sa.select(files.c.id).where(condition)
    db.execute(file_chunks.delete().where(file_chunks.c.file_id.in_(ids)))
    db.execute(files.delete().where(condition))


def delete_unused(db: sa.Connection, app_id: str, file_ids: Collection[str]) -> int:
    """Delete those of an app's files that belong to no run, and return how many there were."""
    query = sa.select(files.c.id).filter_by(app_id=app_id, run_id=None)
    # The lock keeps a run from taking a file whose chunks are being deleted.
    unused = db.scalars(query.where(files.c.id.in_(file_ids)).with_for_update()).all()
    delete(db, files.c.id.in_(unused))
    return len(unused)


def _add_chunk(
    db: sa.Connection, file_id: str, number: int, data: bytes, final_size: int | None = None
) -> None:
    db.execute(file_chunks.insert().values(file_id=file_id, number=number, data=data))
    if final_size is not None:
        db.execute(files.update().filter_by(id=file_id).values(size=final_size))


def _read_chunk(db: sa.Connection, file_id: str, number: int) -> bytes | None:
    query = sa.select(file_chunks.c.data).filter_by(file_id=file_id, number=number)
    data: bytes | None = db.scalar(query)
    return data
