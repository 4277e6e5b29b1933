"""Lists, searches and counts the machines of an owner or of an app."""

import time
from collections import Counter
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from soba.core.hub_responses import MachineInfo
from soba.hub import machines as machine_store
from soba.hub.pages.paging import PAGE_SIZE, Paged, offset_of
from soba.hub.tables import machines
from soba.hub.tickets import TicketOwner

_SAMPLED_MACHINES = 100
_MAX_REASONS = 8


class ListedMachine(Struct, frozen=True):
    """A machine, with what the pages show of it beyond the API's description."""

    info: MachineInfo
    app_id: str
    user: str | None
    chosen_models: dict[str, str] | None
    """As in `WorkerStatus`."""


class MachineCounts(Struct, frozen=True):
    """How many machines are paired, and how many of them are online."""

    total: int
    online: int


class MachineList(Struct, frozen=True):
    """A page of machines, and the counts of all that match."""

    page: Paged[ListedMachine]
    counts: MachineCounts


class WithheldRuntimes(Struct, frozen=True):
    """The commonest reasons for which an app's online machines withhold a runtime."""

    reasons: list[tuple[tuple[str, str], int]]
    """Each runtime and reason, with the number of machines that give it."""
    sampled: int
    """The number of machines that were looked at."""


def describe(row: sa.Row[Any]) -> ListedMachine:
    """Convert a machine's row."""
    status = machine_store.status_of(row)
    chosen = status.chosen_models if status else None
    return ListedMachine(machine_store.describe(row), row.app_id, row.user_id, chosen)


def count_machines(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> MachineCounts:
    """Count the machines that meet the conditions."""
    query = sa.select(sa.func.count(), sa.func.count().filter(_is_online())).select_from(machines)
    return MachineCounts(*db.execute(query.where(*conditions)).one())


def list_machines(
    db: sa.Connection, owner: TicketOwner, search: str = "", number: int = 1, size: int = PAGE_SIZE
) -> MachineList:
    """List a user's own machines and the shared ones, or all of an app's if there is no user.

    A user's own come first, then those that are online, and then the newest.
    """
    in_app, is_shared = machines.c.app_id == owner.app_id, machines.c.user_id.is_(None)
    matching, order = [in_app], [_is_online().desc(), machines.c.created.desc(), machines.c.id]
    if owner.user is not None:
        # In this form, each half is read from the index.
        matching = [(in_app & (machines.c.user_id == owner.user)) | (in_app & is_shared)]
        order.insert(0, is_shared.asc())
    text = (
        machines.c.name + " " + machines.c.id + " " + sa.func.coalesce(machines.c.user_id, "shared")
    )
    matching += [text.icontains(word, autoescape=True) for word in search.split()]
    counts = count_machines(db, *matching)
    offset = offset_of(number, counts.total)
    # The ids first, so that no machine's status is sorted.
    ids = sa.select(machines.c.id).where(*matching).order_by(*order).offset(offset).limit(size)
    rows = db.execute(
        machines.select().where(machines.c.id.in_(db.scalars(ids).all())).order_by(*order)
    )
    return MachineList(Paged(list(map(describe, rows)), counts.total, offset), counts)


def withheld_runtimes(db: sa.Connection, app_id: str) -> WithheldRuntimes:
    """Count why runtimes are withheld, on a sample of an app's online machines."""
    online = machines.select().where(machines.c.app_id == app_id, _is_online())
    rows = db.execute(online.limit(_SAMPLED_MACHINES)).all()
    found: Counter[tuple[str, str]] = Counter()
    for row in rows:
        found.update({(one.id, one.reason) for one in machine_store.describe(row).withheld})
    commonest = sorted(found.items(), key=lambda item: (-item[1], item[0]))
    return WithheldRuntimes(commonest[:_MAX_REASONS], len(rows))


def _is_online() -> sa.ColumnElement[bool]:
    return machines.c.online_until > time.time()
