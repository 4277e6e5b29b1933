"""Lists the runtimes that may serve a run, given where its session has been."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from soba.core.errors import NoRuntime
from soba.core.hub_protocol import RunRequest
from soba.core.offers import (
    METERED,
    MachineOffers,
    RejectedRuntime,
    RuntimeChoice,
    RuntimeMatchResult,
)
from soba.hub import matching
from soba.hub.machines import HOSTED
from soba.hub.runs import RunRow, load_request
from soba.hub.tables import runs, sessions

_WAY_OUT = "With `handoff`, the session can continue on another runtime that `accept` allows."


class _Location(NamedTuple):
    machine: str
    runtime: str


def choices_for(
    db: sa.Connection,
    app_id: str,
    request: RunRequest,
    hosted: MachineOffers,
    *,
    include_offline: bool = False,
) -> list[RuntimeChoice]:
    """Return every runtime that a run may use, the best first. Raises NoRuntime if there is none.

    Without `handoff`, a session stays on its runtime, except that a hosted one may return to the
    machine that it left. With `include_offline`, a machine that is offline matches by what it last
    offered.
    """

    def match_on(machine: str | None) -> RuntimeMatchResult:
        return matching.match_runtimes(
            db,
            app_id,
            request.user,
            request.requirements,
            hosted,
            machine,
            include_offline=include_offline,
        )

    own = _own_locations(db, request.session) if request.session else []
    # The session's machine is asked for by name, as a user's list holds only the most recent.
    routes = [match_on(location.machine) for location in own]
    if request.handoff or not own:
        routes.append(match_on(None))
    choices = list(dict.fromkeys(choice for route in routes for choice in route.choices))
    rejected = list(dict.fromkeys(one for route in routes for one in route.passed_over))
    if own and not request.handoff:
        choices = [choice for choice in choices if (choice.machine, choice.runtime) in own]
        if not choices:
            raise _cannot_stay(own[0], rejected)
    if not choices:
        raise NoRuntime(rejected)
    return _ranked(choices, own, request) if own else choices


def location_after(db: sa.Connection, run: RunRow) -> dict[str, Any]:
    """The changes to a session's row that say where it is once `run` has ended.

    A run that did nothing moves only a new session, which has nothing to leave behind.
    """
    if run.acted or (run.dispatched and (request := load_request(db, run)) and not request.session):
        return {"machine_id": run.machine_id, "runtime": run.runtime}
    return {}


def _own_locations(db: sa.Connection, session_id: str) -> list[_Location]:
    """Where a session is, and then, if that is the hub, where it last ran on a machine."""
    query = sa.select(sessions.c.machine_id, sessions.c.runtime).filter_by(id=session_id)
    found = [_Location(*row) for row in db.execute(query)]
    if found and found[0].machine == HOSTED:
        latest = (
            sa.select(runs.c.machine_id, runs.c.runtime)
            .where(runs.c.session_id == session_id, runs.c.machine_id != HOSTED, runs.c.acted)
            .order_by(runs.c.created.desc())
        )
        found += [_Location(*row) for row in db.execute(latest.limit(1))]
    return found


def _ranked(
    choices: Iterable[RuntimeChoice], own: Sequence[_Location], request: RunRequest
) -> list[RuntimeChoice]:
    """Order the choices by `accept`, and within a cost class put the session's own places first.

    A session keeps its machine, which has its files, unless it pays there and `accept` prefers a
    runtime elsewhere.
    """
    own_machines = [location.machine for location in own]

    def rank(choice: RuntimeChoice) -> tuple[int, bool, bool]:
        is_new_machine = choice.machine not in own_machines
        is_new_runtime = (choice.machine, choice.runtime) not in own
        return request.accept.index(choice.cost_class), is_new_machine, is_new_runtime

    ranked = sorted(choices, key=rank)
    if here := [choice for choice in ranked if choice.machine == own[0].machine]:
        staying = next((one for one in here if one.runtime == own[0].runtime), here[0])
        if staying.cost_class not in METERED or ranked[0] in here:
            ranked.remove(staying)
            ranked.insert(0, staying)
    return ranked


def _cannot_stay(location: _Location, rejected: list[RejectedRuntime]) -> NoRuntime:
    """The error for a session whose own runtime cannot serve, and which may not leave it."""
    if all(one.runtime not in ("*", location.runtime) for one in rejected):
        reason = "It is not offered, or not asked for."
        rejected = [*rejected, RejectedRuntime(location.runtime, reason, location.machine)]
    explained = [
        replace(one, reason=f"{one.reason} {_WAY_OUT}") if one.runtime == "*" else one
        for one in rejected
    ]
    headline = f"The session is on {location.runtime}, and stays there without `handoff`."
    return NoRuntime(explained, headline)
