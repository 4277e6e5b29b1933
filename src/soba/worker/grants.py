"""What the owner lets each app do. It is kept here, and nothing that a hub sends changes it."""

import time
from pathlib import Path

import msgspec
from msgspec import Struct

from soba.config.files import edit_json_file, read_json_object
from soba.config.home import HomePaths
from soba.config.validation import convert_or_raise
from soba.core.errors import ConfigError
from soba.core.hub_protocol import Access, Id

VERSION = 1


class Grant(Struct, frozen=True, kw_only=True):
    id: Id
    """This machine's id on the hub."""
    hub: str
    app: str
    token: str
    folder: str
    access: Access = "write"
    runtimes: tuple[str, ...] = ()
    """With none, every model runtime that is `local`."""
    monthly_budget: float = 0
    shared: bool = False
    holder: str = ""
    """The hub's mark for the app and the user. Pairing them again replaces this grant."""


class _Grants(Struct):
    version: int = VERSION
    grants: list[Grant] = []


def folder_of(home: HomePaths) -> Path:
    return home.state / "worker"


def _file(home: HomePaths) -> Path:
    return folder_of(home) / "grants.json"


def read(home: HomePaths) -> list[Grant]:
    content = read_json_object(_file(home)) or {}
    if content.get("version", VERSION) != VERSION:
        raise ConfigError(f"{_file(home)} was written by a newer Soba. Update Soba.")
    return convert_or_raise(content, _Grants, str(_file(home))).grants


def put(home: HomePaths, grant_id: str, grant: Grant | None) -> None:
    """Save a grant, or with None remove it."""
    with edit_json_file(_file(home)) as content:
        kept = [one for one in read(home) if one.id != grant_id]
        content |= msgspec.to_builtins(_Grants(grants=[*kept, grant] if grant else kept))


class SpendingLedger:
    """What one grant has spent of the owner's keys, by month."""

    def __init__(self, home: HomePaths, grant: Grant) -> None:
        self._path = folder_of(home) / grant.id / "spending.json"
        self._budget = grant.monthly_budget
        self._months: dict[str, float] = (read_json_object(self._path) or {}).get("months", {})

    @property
    def spent(self) -> float:
        return self._months.get(_month(), 0.0)

    @property
    def left(self) -> float:
        return self._budget - self.spent

    def add(self, dollars: float) -> None:
        """Raises StorageError, with the amount still counted for this process."""
        if dollars:
            self._months[_month()] = max(0.0, self.spent + dollars)
            with edit_json_file(self._path) as content:
                content |= {"version": VERSION, "months": self._months}


def _month() -> str:
    return time.strftime("%Y-%m", time.gmtime())
