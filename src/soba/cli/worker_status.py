"""The `soba-worker --status` command."""

import asyncio

from soba.cli.output import print_json
from soba.cli.table import print_table
from soba.config.loader import load
from soba.core.offers import RuntimeOffer
from soba.runtimes.detection import detect

_MAX_MODELS_SHOWN = 4


def show_status(as_json: bool) -> None:
    """Print the runtimes that this machine offers, and why any others are withheld."""
    # Load from the home folder: what a machine offers does not depend on the current directory.
    report = asyncio.run(detect(load("~", apply_workspaces=False), search=True))
    if as_json:
        print_json(report, indent=2)
        return
    if report.offers:
        heading = ("RUNTIME", "VERSION", "FAMILY", "COST", "SIGNED IN", "DEFAULT", "MODELS")
        print_table(heading, [_row(offer) for offer in report.offers])
    else:
        print("This machine offers nothing yet.")
    if report.withheld:
        print()
        print_table(("WITHHELD", "WHY", "FIX"), [(w.id, w.reason, w.fix) for w in report.withheld])


def _row(offer: RuntimeOffer) -> tuple[str, ...]:
    names = [model.id for model in offer.models]
    names += [f"{model.id} (embeddings)" for model in offer.embedding_models]
    more = f" (+{len(names) - _MAX_MODELS_SHOWN})" if len(names) > _MAX_MODELS_SHOWN else ""
    price = f" (${offer.pricing.input:g}, ${offer.pricing.output:g} /M)" if offer.pricing else ""
    return (
        offer.id,
        offer.version or "-",
        offer.family,
        offer.cost_class + price,
        {True: "yes", False: "no", None: "unknown"}[offer.signed_in],
        offer.default_model or ("Auto" if offer.family == "agent" else "-"),
        ", ".join(names[:_MAX_MODELS_SHOWN]) + more,
    )
