"""The match."""

from collections.abc import Mapping

from soba.config.runtime_registry import RUNTIMES
from soba.core.offers import (
    METERED,
    MachineOffers,
    MatchResult,
    Offer,
    OfferedModel,
    RejectedRuntime,
    RuntimeChoice,
    RuntimeRequirements,
)

_LISTED = 8


def match(reports: Mapping[str, MachineOffers], wish: RuntimeRequirements) -> MatchResult:
    """`reports` is by machine. Cost class ranks first, then `runtimes`, then the order given."""
    choices, passed = [], []
    for machine, report in reports.items():
        withheld = {one.id for one in report.withheld}
        for offer in report.offers:
            if offer.id not in withheld:
                verdict = _judge(offer, wish, machine)
                if isinstance(verdict, RuntimeChoice):
                    choices.append(verdict)
                else:
                    passed.append(RejectedRuntime(offer.id, verdict, machine))
        passed += [
            RejectedRuntime(w.id, f"{w.reason} Fix: {w.fix}", machine) for w in report.withheld
        ]
    seen = {one.runtime for one in choices} | {one.runtime for one in passed}
    passed += [
        RejectedRuntime(name, "It is not offered.")
        for name in wish.runtimes or ()
        if name not in seen
    ]

    def rank(choice: RuntimeChoice) -> tuple[int, int]:
        place = wish.runtimes.index(choice.runtime) if wish.runtimes else 0
        return wish.accept.index(choice.cost_class), place

    return MatchResult(tuple(sorted(choices, key=rank)), tuple(passed))


def _judge(offer: Offer, wish: RuntimeRequirements, machine: str) -> RuntimeChoice | str:
    """The choice that an offer gives, or why it gives none."""
    if wish.runtimes is not None and offer.id not in wish.runtimes:
        return "It is not among the runtimes asked for."
    if wish.family not in (None, offer.family):
        return f"It is not a {wish.family} runtime."
    name = wish.model or offer.default_model
    model = _find(offer, name)
    if not model and (wish.model or offer.family == "model"):
        some = ", ".join(one.id for one in offer.models[:_LISTED])
        more = ", ..." * (len(offer.models) > _LISTED)
        lack = f"It does not serve `{name}`" if name else "It has no default model"
        return f"{lack}. It has: {some or 'none'}{more}."
    model = model or OfferedModel("", pricing=offer.pricing)
    cost_class = model.cost_class or offer.cost_class
    if cost_class not in wish.accept:
        return f"Its cost class, {cost_class}, is not accepted."
    if lacking := [need for need in wish.needs if need not in offer.capabilities]:
        return f"It has no {' and no '.join(lacking)}."
    if (wish.needs or wish.app_tools) and not model.tools:
        return f"`{name}` cannot call tools."
    if wish.app_tools and not offer.app_tools:
        return "It cannot call an app's tools."
    reports_cost = (
        RUNTIMES[offer.id].reports_cost if offer.id in RUNTIMES else offer.family == "agent"
    )
    if wish.max_cost and cost_class in METERED and not (model.pricing or reports_cost):
        return f"The price of `{name or 'auto'}` is unknown, so `max_cost` cannot be kept."
    return RuntimeChoice(offer.id, name, cost_class, machine)


def _find(offer: Offer, name: str | None) -> OfferedModel | None:
    # To Ollama, a name with no tag is the one tagged `latest`.
    names = (name, f"{name}:latest") if offer.id == "ollama" else (name,)
    return next((model for model in offer.models if name and model.id in names), None)
