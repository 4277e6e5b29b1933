"""Everything that a user's machines and the hub offer that user, read in one transaction."""

from random import random

import sqlalchemy as sa
from msgspec import Struct

from soba.core.hub_responses import MachineInfo
from soba.core.offers import MachineOffers, RuntimeOffer
from soba.hub import billing, machines


class UserOffers(Struct, frozen=True):
    """What could serve a user's requests. It is the same whatever the request."""

    user: str
    machines: list[MachineInfo]
    """The user's own and then the app's shared ones. An offline one has what it last offered."""
    hosted: MachineOffers
    """The hub's offers, of which those that a budget cannot pay for are withheld."""
    all_hosted: tuple[RuntimeOffer, ...]
    """The hub's offers, whatever is left of the budgets."""
    connections_to_ask: list[tuple[str, str]] = []
    """The id and the connection of each machine that can be asked for fresh offers."""

    def runtime_ids(self) -> set[str]:
        """Return the id of every runtime that is set up, whether or not it can serve now."""
        reports: list[MachineInfo | MachineOffers] = [*self.machines, self.hosted]
        offered = {one.id for report in reports for one in report.offers}
        return offered | {one.id for report in reports for one in report.withheld}

    def by_preference(self) -> list[MachineInfo]:
        """Order the machines for one request. Shared ones are shuffled, to spread the load."""
        return sorted(self.machines, key=lambda one: one.shared and 1 + random())


def read_user_offers(
    db: sa.Connection, app_id: str, user: str, hosted: MachineOffers
) -> UserOffers:
    """Read a user's machines, and which of the `hosted` offers the budgets can pay for."""
    affordable = billing.affordable_offers(db, app_id, user, hosted) if hosted.offers else hosted
    rows = machines.rows_for_user(db, app_id, user)
    described = [machines.describe(row) for row in rows]
    return UserOffers(user, described, affordable, hosted.offers, machines.connections_to_ask(rows))
