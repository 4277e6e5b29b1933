"""Chooses runtimes for a request from a user's machines and the hub's own providers."""

from random import random

import sqlalchemy as sa
from msgspec.structs import replace

from soba.core.offers import (
    MachineOffers,
    RejectedRuntime,
    RuntimeMatchResult,
    RuntimeRequirements,
)
from soba.hub import billing
from soba.hub.machines import HOSTED, describe, list_for_user
from soba.hub.no_match_causes import NO_MACHINE, NO_PROVIDER, lacks_provider, wants_machine
from soba.hub.tables import machines
from soba.routing.match import match

_UNPAIRED = RejectedRuntime("*", "The session's machine was unpaired, or paired anew.")


def match_runtimes(
    db: sa.Connection,
    app_id: str,
    user: str,
    requirements: RuntimeRequirements,
    hosted: MachineOffers,
    session_machine: str | None = None,
    *,
    include_offline: bool = False,
) -> RuntimeMatchResult:
    """Rank the runtimes that meet the requirements, and say why each other one was rejected.

    `session_machine` restricts the match to the machine that an existing session is on. With
    `include_offline`, a machine that is offline matches by what it last offered.
    """
    if session_machine is None:
        # Shared machines are shuffled, or the first would get all of an app's runs.
        candidates = sorted(
            list_for_user(db, app_id, user), key=lambda m: m.shared and 1 + random()
        )
    else:
        rows = db.execute(
            machines.select().where(machines.c.id == session_machine, machines.c.app_id == app_id)
        )
        candidates = [describe(row) for row in rows]
    offers = {
        one.id: MachineOffers(one.offers, one.withheld)
        for one in sorted(candidates, key=lambda machine: not machine.online)
        if one.online or include_offline
    }
    rejected = []
    if session_machine in (None, HOSTED):
        if lacks_provider(requirements.accept, hosted):
            rejected.append(NO_PROVIDER)
        if "hosted" not in requirements.accept and requirements.runtimes is None:
            hosted = MachineOffers(hosted.offers)  # a provider's outage is not this run's concern
        offers[HOSTED] = (
            billing.affordable_offers(db, app_id, user, hosted) if hosted.offers else hosted
        )
    if session_machine or wants_machine(requirements.accept, requirements.runtimes, hosted):
        rejected += [
            RejectedRuntime("*", f"{one.name} is offline.", one.id)
            for one in candidates
            if not one.online
        ]
        if not candidates and session_machine != HOSTED:
            rejected.append(_UNPAIRED if session_machine else NO_MACHINE)
    found = match(offers, requirements)
    return replace(found, passed_over=(*found.passed_over, *rejected))
