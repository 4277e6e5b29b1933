"""The `soba-worker --status` command."""

import asyncio
import shutil
from collections.abc import Sequence

import msgspec

from soba.cli.output import print_json
from soba.cli.table import print_table
from soba.cli.worker_grants import grant_as_json
from soba.cli.worker_terms import one_line, say, warn
from soba.config.loader import Config
from soba.core.errors import ConfigError
from soba.core.formatting import plural
from soba.core.offers import MachineOffers, RuntimeOffer
from soba.routing.preset_selection import unnamed_ids
from soba.runtimes.detection import detect
from soba.worker import grant_policy
from soba.worker.grants import Grant, SpendingLedger, load_grants
from soba.worker.worker_process import RunningWorker, running_worker

_MAX_MODELS_IN_ROW = 4


def show_status(as_json: bool) -> None:
    """Print what this machine offers, what each grant withholds, and whether a worker runs."""
    config = grant_policy.load_owner_config()
    try:
        ledgers = {grant: SpendingLedger(config.home, grant) for grant in load_grants(config.home)}
    except ConfigError as error:
        warn(f"The grants are not shown. {error}")
        ledgers = {}
    report, for_grants = asyncio.run(_detect(config, list(ledgers)))
    granted = {
        grant: grant_policy.filter_by_cost(
            grant_policy.apply_grant(config, grant, True, for_grants), grant, ledger.remaining
        )
        for grant, ledger in ledgers.items()
    }
    worker = running_worker(config.home)
    if as_json:
        listed = [
            grant_as_json(grant, ledgers[grant].spent)
            | {"offered": [offer.id for offer in found.offers], "withheld": found.withheld}
            | {"connection": worker.connections.get(grant.id) if worker else None}
            for grant, found in granted.items()
        ]
        process = {"running": worker is not None, "pid": worker.pid if worker else None}
        print_json(msgspec.to_builtins(report) | {"worker": process, "grants": listed}, indent=2)
        return
    _print_machine(report)
    for grant, found in granted.items():
        _print_grant(grant, found, worker)
    print()
    if worker:
        process_id = f" (process {worker.pid})" if worker.pid else ""
        print(f"A worker is running{process_id}. To stop it: soba-worker stop")
    elif granted:
        print("No worker is running. To serve the apps, run: soba-worker")
    else:
        print("No worker is running. To pair an app: soba-worker connect HUB_URL CODE")


async def _detect(config: Config, grants: Sequence[Grant]) -> tuple[MachineOffers, MachineOffers]:
    """What the machine offers, and the same with the presets that only a grant has named."""
    presets = unnamed_ids(config) & {name for grant in grants for name in grant.runtimes}
    report, named = await asyncio.gather(detect(config, search=True), detect(config, presets))
    return report, MachineOffers(
        (*(one for one in report.offers if one.id not in presets), *named.offers),
        (*(one for one in report.withheld if one.id not in presets), *named.withheld),
    )


def _print_machine(report: MachineOffers) -> None:
    if report.offers:
        heading = ("RUNTIME", "VERSION", "FAMILY", "COST", "SIGNED IN", "DEFAULT", "MODELS")
        print_table(heading, [_row(offer) for offer in report.offers])
    else:
        print("This machine offers nothing yet.")
    for offer in report.offers:
        if len(names := _model_names(offer)) > _MAX_MODELS_IN_ROW:
            print()
            say(f"The models of {offer.id}:")
            _print_columns(sorted(map(one_line, names)))
    if report.withheld:
        print()
        print_table(("WITHHELD", "WHY", "FIX"), [(w.id, w.reason, w.fix) for w in report.withheld])


def _print_columns(names: Sequence[str]) -> None:
    """Print names down as many columns as fit the terminal, as `ls` does."""
    width = max(map(len, names)) + 2
    columns = max(1, (shutil.get_terminal_size().columns - 2) // width)
    rows = -(-len(names) // columns)
    for row in range(rows):
        print(f"  {''.join(name.ljust(width) for name in names[row::rows]).rstrip()}")


def _print_grant(grant: Grant, found: MachineOffers, worker: RunningWorker | None) -> None:
    connection = worker.connections.get(grant.id) if worker else None
    print()
    say(f"{grant.app} ({grant.id}) at {grant.hub}")
    if connection:
        say(f"  {connection.problem or 'Connected.'}")
    say(f"  Offered: {', '.join(offer.id for offer in found.offers) or 'nothing'}")
    for one in found.withheld:
        say(f"  Withheld: {one.id}. {one.reason}")
        if one.fix:  # on a line of its own, to be copied
            say(f"    {one.fix}")


def _model_names(offer: RuntimeOffer) -> list[str]:
    names = [model.id for model in offer.models]
    return names + [f"{model.id} (embeddings)" for model in offer.embedding_models]


def _row(offer: RuntimeOffer) -> tuple[str, ...]:
    names = _model_names(offer)
    fits = len(names) <= _MAX_MODELS_IN_ROW
    price = f" (${offer.pricing.input:g}, ${offer.pricing.output:g} /M)" if offer.pricing else ""
    return (
        offer.id,
        offer.version or "-",
        offer.family,
        offer.cost_class + price,
        {True: "yes", False: "no", None: "unknown"}[offer.signed_in],
        offer.default_model or ("Auto" if offer.family == "agent" else "-"),
        ", ".join(names) if fits else f"{plural(len(names), 'model')}, listed below",
    )
