"""The commands of `soba-worker` that create, list, change and end grants."""

import argparse
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from soba.cli import worker_terms as terms
from soba.cli.output import print_json
from soba.cli.table import print_table
from soba.cli.worker_terms import say
from soba.config.home import HomePaths
from soba.core.errors import ConfigError
from soba.worker import grants
from soba.worker.grants import Grant, SpendingLedger
from soba.worker.worker_process import running_worker


def run_grant_command(home: HomePaths, parsed: argparse.Namespace) -> None:
    """Run `pair`, `grants`, `grants set` or `unpair`."""
    if parsed.command == "pair":
        _pair(home, parsed)
    elif parsed.command == "unpair":
        _unpair(home, parsed.grant)
    elif parsed.change:
        _set_grant(home, parsed)
    else:
        _list_grants(home, parsed.json)


def _pair(home: HomePaths, parsed: argparse.Namespace) -> None:
    from soba.worker.connection import validate_hub_url
    from soba.worker.pairing import pair

    terms.check_runtimes(parsed.runtime)
    if parsed.monthly_budget and not parsed.runtime:
        raise ConfigError(terms.BUDGET_NEEDS_RUNTIMES)
    blank = Grant(id="", hub=validate_hub_url(parsed.hub), app="", token="", folder="")
    wanted = terms.with_flags(blank, parsed, terms.checked_folder(home, parsed.dir))
    terms.confirm_agents(parsed.runtime, terms.NOTHING_PAIRED)
    grant, earlier = pair(home, wanted, parsed.code, parsed.name, parsed.access)
    terms.describe_pairing(grant, earlier)
    terms.warn_of_withheld(home, grant)
    if running_worker(home):
        print("A worker is running already, and will serve it.")
    else:
        print("To serve it, keep this running: soba-worker")


def _list_grants(home: HomePaths, as_json: bool) -> None:
    found = [(grant, SpendingLedger(home, grant).spent) for grant in grants.load_grants(home)]
    if as_json:
        print_json([grant_as_json(grant, spent) for grant, spent in found], indent=2)
        return
    rows = [
        (
            *(grant.id, grant.app, grant.hub, grant.folder, grant.access),
            terms.runtime_names(grant, local="local"),
            f"${spent:.2f} of ${grant.monthly_budget:g}",
        )
        for grant, spent in found
    ]
    print_table(("ID", "APP", "HUB", "FOLDER", "ACCESS", "RUNTIMES", "THIS MONTH"), rows)


def grant_as_json(grant: Grant, spent: float) -> dict[str, Any]:
    """The fields of a grant that `--json` prints, among which its token is not."""
    fields = ("id", "app", "hub", "folder", "access", "runtimes", "monthly_budget", "shared")
    shown = {name: getattr(grant, name) for name in fields}
    return shown | {"spent": spent, "all_local": grant.all_local}


def _set_grant(home: HomePaths, parsed: argparse.Namespace) -> None:
    from soba.worker.pairing import exposes_user_folders

    before = _find_grant(home, parsed.grant, "to change")
    names_runtimes = parsed.runtime or parsed.all_local
    if parsed.add and not names_runtimes:
        raise ConfigError("Say what to add, with --runtime or --all-local.")
    if not (names_runtimes or parsed.access or parsed.dir or parsed.monthly_budget is not None):
        raise ConfigError(
            "Say what to change, with --runtime, --all-local, --monthly-budget, --access or --dir."
        )
    terms.check_runtimes(name for name in parsed.runtime if name not in before.runtimes)
    after = terms.with_flags(before, parsed, terms.checked_folder(home, parsed.dir))
    if names_runtimes:
        named = (*before.runtimes, *parsed.runtime) if parsed.add else parsed.runtime
        all_local = parsed.all_local or (parsed.add and before.all_local)
        after = replace(
            after, runtimes=tuple(dict.fromkeys(named)), plus_local=bool(all_local and named)
        )
    if parsed.monthly_budget and not after.runtimes:
        raise ConfigError(terms.BUDGET_NEEDS_RUNTIMES)
    if not parsed.dir and exposes_user_folders(before, after):
        raise ConfigError(
            f"With read access, every user reads all of {after.folder}, which may hold other "
            "users' folders. Name the folder that all may read, with --dir."
        )
    added = [name for name in after.runtimes if name not in before.runtimes]
    terms.confirm_agents(added, "Nothing was changed.")
    after = save_change(home, before, after, names_folder=bool(parsed.dir))
    terms.warn_of_withheld(home, after)


def save_change(home: HomePaths, before: Grant, after: Grant, *, names_folder: bool) -> Grant:
    """Save a grant's new terms, say what they are and what they take away, and return them."""
    from soba.worker.pairing import create_folder

    if names_folder or after.folder != before.folder:
        after = replace(after, folder=create_folder(Path(after.folder)))
    grants.update_grant(home, before, after)
    outcome = "is unchanged" if after == before else "is changed, and keeps its sessions"
    say(f"The grant of {after.app} ({after.id}) {outcome}.")
    terms.describe_terms(after)
    if dropped := _dropped_runtimes(before, after):
        say(f"It may no longer use {', '.join(dropped)}.")
    terms.describe_folder_change(before, after)
    if after != before and (worker := running_worker(home)) and not worker.pid:
        terms.warn(
            "The running worker is of an older Soba. Restart it, so that this holds in full."
        )
    return after


def _dropped_runtimes(before: Grant, after: Grant) -> list[str]:
    from soba.worker.grant_policy import granted_runtimes

    try:
        kept = granted_runtimes(after)
        return [name for name in granted_runtimes(before) if name not in kept]
    except ConfigError:  # `warn_of_withheld` reports it
        return []


def _find_grant(home: HomePaths, wanted: str | None, purpose: str) -> Grant:
    saved = grants.load_grants(home)
    # An id comes first: a hub can name its app like an id, but cannot give an id like a name.
    found = [grant for grant in saved if grant.id == wanted]
    found = found or [grant for grant in saved if wanted in (None, grant.app)]
    if not found:
        which = f"`{wanted}`" if wanted else purpose
        raise ConfigError(f"There is no grant {which}. See: soba-worker grants")
    if len(found) > 1:
        raise ConfigError("Name one grant by its id. See: soba-worker grants")
    return found[0]


def _unpair(home: HomePaths, wanted: str | None) -> None:
    from soba.worker.pairing import unpair

    grant = _find_grant(home, wanted, "to end")
    hub_notified = unpair(home, grant)
    say(f"Unpaired from {grant.app}. Its folder is kept: {grant.folder}")
    if (state := grants.worker_folder(home) / grant.id).exists():
        print(f"So are its sessions: {state}")
    if not hub_notified:
        print("The hub could not be told, so it will show this machine as offline.")
