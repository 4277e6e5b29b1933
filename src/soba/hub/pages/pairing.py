"""The pairing code that a page shows, and the commands that use it."""

import shlex

import sqlalchemy as sa
from msgspec import Struct

from soba.hub import tickets
from soba.hub.tickets import TicketOwner
from soba.system.http import is_loopback

_MIN_SECONDS_LEFT = 600
_OLD_ADVICE = "soba-worker pair HUB_URL CODE "


class Pairing(Struct, frozen=True):
    """A hub's address, and a pairing code that still works."""

    url: str
    code: str

    @property
    def command(self) -> str:
        """The command that connects a machine."""
        return shlex.join(["soba-worker", "connect", self.url, self.code])

    @property
    def is_local(self) -> bool:
        """Whether the address works only on the hub's own machine."""
        return is_loopback(self.url)

    def complete(self, fix: str, machine_name: str) -> str:
        """Fill in an older worker's advice to pair again. It does not know its own name."""
        start = shlex.join(["soba-worker", "pair", self.url, self.code])
        return f"{start} {fix.removeprefix(_OLD_ADVICE)} --name={shlex.quote(machine_name)}"


def needs_code(fix: str) -> bool:
    """Whether a runtime's fix is from an older worker, which can change a grant only by pairing."""
    return fix.startswith(_OLD_ADVICE)


def fresh_pairing(db: sa.Connection, url: str, owner: TicketOwner, shown: str) -> Pairing:
    """Keep the code that a page has `shown`, unless it is used or soon expires, or issue one."""
    holder = tickets.find_owner(db, "pairing", shown, consume=False, seconds_left=_MIN_SECONDS_LEFT)
    return Pairing(url, shown if holder == owner else tickets.issue(db, "pairing", owner))
