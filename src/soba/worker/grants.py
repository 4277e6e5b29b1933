"""Grants, which record what the owner lets each app do, and what each has spent.

They are stored on this machine, and nothing that a hub sends changes them.
"""

import time
from pathlib import Path

import msgspec
from msgspec import Struct

from soba.config.files import edit_json_file, read_json_object
from soba.config.home import HomePaths
from soba.config.validation import convert_or_raise
from soba.core.errors import ConfigError
from soba.core.hub_protocol import Id
from soba.core.offers import Access

VERSION = 1


class Grant(Struct, frozen=True, kw_only=True):
    """The owner's permission for one app to use this machine: a folder, runtimes and a budget."""

    id: Id
    """This machine's id on the hub."""
    hub: str
    app: str
    token: str
    folder: str
    access: Access = "write"
    runtimes: tuple[str, ...] = ()
    """The runtimes that the app may use. Empty means every `local` model runtime."""
    monthly_budget: float = 0
    shared: bool = False
    """Whether the grant serves all of the app's users, and not only the machine's owner."""
    holder: str = ""
    """The hub's identifier for the app and user. Pairing them again replaces this grant."""
    plus_local: bool = False
    """Whether the app may use every `local` model runtime as well as `runtimes`."""

    @property
    def all_local(self) -> bool:
        """Whether the app may use every `local` model runtime, even one that is added later."""
        return self.plus_local or not self.runtimes


class _GrantsFile(Struct):
    version: int = VERSION
    grants: list[Grant] = []


def worker_folder(home: HomePaths) -> Path:
    """The folder that holds the grants file, and a subfolder of state for each grant."""
    return home.state / "worker"


def _grants_file(home: HomePaths) -> Path:
    return worker_folder(home) / "grants.json"


def load_grants(home: HomePaths) -> list[Grant]:
    """Return every saved grant. Raises ConfigError if the file is invalid or too new."""
    content = read_json_object(_grants_file(home)) or {}
    if content.get("version", VERSION) != VERSION:
        raise ConfigError(f"{_grants_file(home)} was written by a newer Soba. Update Soba.")
    return convert_or_raise(content, _GrantsFile, str(_grants_file(home))).grants


def save_grant(home: HomePaths, grant_id: str, grant: Grant | None) -> None:
    """Save `grant` in place of the one with `grant_id`, or remove that one if `grant` is None."""
    with edit_json_file(_grants_file(home)) as content:
        others = [one for one in load_grants(home) if one.id != grant_id]
        content |= msgspec.to_builtins(_GrantsFile(grants=[*others, grant] if grant else others))


def update_grant(home: HomePaths, before: Grant, after: Grant) -> None:
    """Save new terms for a grant. Raises ConfigError if it is no longer as it was `before`."""
    with edit_json_file(_grants_file(home)) as content:
        if before not in (saved := load_grants(home)):
            raise ConfigError("The grant was changed or ended meanwhile. See: soba-worker grants")
        updated = [after if one == before else one for one in saved]
        content |= msgspec.to_builtins(_GrantsFile(grants=updated))


class SpendingLedger:
    """A record on disk of the dollars that one grant has spent on the owner's keys, by month.

    The file counts what is held for requests in flight as spent, so a kill leaves it charged.
    """

    def __init__(self, home: HomePaths, grant: Grant) -> None:
        self._path = worker_folder(home) / grant.id / "spending.json"
        self._budget = grant.monthly_budget
        self._months: dict[str, float] = (read_json_object(self._path) or {}).get("months", {})
        self._saved = dict(self._months)
        self._holds: list[float] = []
        self._closed_month = ""

    @property
    def spent(self) -> float:
        """The dollars spent in the current calendar month, in UTC, without what is `held`."""
        return self._months.get(_current_month(), 0.0)

    @property
    def held(self) -> float:
        """The dollars set aside for this process's requests in flight."""
        return sum(self._holds)

    @property
    def remaining(self) -> float:
        """The dollars of this month's budget that are not spent, negative after an overrun."""
        return 0 if self._closed_month == _current_month() else self._budget - self.spent

    def set_budget(self, dollars: float) -> None:
        """Change the monthly budget. What is spent and held stays, and a higher one reopens it."""
        if dollars > self._budget:
            self._closed_month = ""
        self._budget = dollars

    def add(self, dollars: float) -> None:
        """Add to this month's spending, and save the ledger if it has changed.

        Raises StorageError if it cannot be saved; this process still counts the amount.
        """
        if dollars > 0:
            self._months[_current_month()] = self.spent + dollars
        self._save()

    def hold(self, dollars: float) -> None:
        """Set dollars aside and save that. If it raises StorageError, nothing is held."""
        self._holds.append(dollars)
        try:
            self._save()
        except BaseException:
            self.release(dollars)
            raise

    def release(self, dollars: float) -> None:
        """Give up a hold. The `add` of its request's cost then saves both in one write."""
        self._holds.remove(dollars)

    def close_month(self) -> None:
        """Have nothing remain of this month's budget, for as long as this process runs."""
        self._closed_month = _current_month()

    def _save(self) -> None:
        months = self._months | ({_current_month(): self.spent + self.held} if self._holds else {})
        if months != self._saved:
            with edit_json_file(self._path) as content:
                content |= {"version": VERSION, "months": months}
            self._saved = months


def _current_month() -> str:
    return time.strftime("%Y-%m", time.gmtime())
