"""Lists the runtimes that may serve a run, given where its session has been."""

import sqlalchemy as sa

from soba.core.hub_protocol import RunRequest
from soba.core.offers import MachineOffers, RuntimeChoice
from soba.hub import matching
from soba.hub.tables import sessions
from soba.routing.failover import (
    choose_runtime,
)


def choices_for(
    db: sa.Connection,
    app_id: str,
    request: RunRequest,
    hosted: MachineOffers,
    *,
    include_offline: bool = False,
) -> list[RuntimeChoice]:
    """Return every runtime that a run may use, the best first. Raises NoRuntime if there is none.

    With `include_offline`, a machine that is offline matches by what it last offered.
    """
    query = sa.select(sessions.c.machine_id, sessions.c.runtime).filter_by(id=request.session)
    session = db.execute(query).first() if request.session else None
    route = matching.match_runtimes(
        db,
        app_id,
        request.user,
        request.requirements,
        hosted,
        session.machine_id if session else None,
        include_offline=include_offline,
    )
    best = choose_runtime(route, session.runtime if session else None, handoff=request.handoff)
    return [best] if session else list(route.choices)
