"""Ranks the models that could answer a request to the endpoint, across machines and the hub."""

import hashlib
from collections.abc import Iterator

from msgspec import Struct

from soba.core.hub_responses import MachineInfo
from soba.core.offers import METERED, MachineOffers, RuntimeChoice, RuntimeOffer
from soba.hub.machines import HOSTED
from soba.hub.user_offers import UserOffers
from soba.routing.model_match import Candidate, Mismatch, ModelQuery, choose_model, price_of
from soba.routing.model_needs import NO_DOUBTS


class Verdict(Struct, frozen=True):
    """What one model runtime would do with a request."""

    machine: MachineInfo | None
    """None is the hub itself."""
    offer: RuntimeOffer
    outcome: Candidate | Mismatch

    @property
    def machine_id(self) -> str:
        """The machine's id, or HOSTED."""
        return self.machine.id if self.machine else HOSTED

    @property
    def is_online(self) -> bool:
        """Whether the runtime can be reached."""
        return not self.machine or self.machine.online


class ModelRanking(Struct, frozen=True):
    """The outcome of matching a request against a user's offers."""

    query: ModelQuery
    offers: UserOffers
    verdicts: list[Verdict]
    """One for each model runtime that the request allows, on offline machines too."""
    choices: tuple[RuntimeChoice, ...]
    """The matches that can be reached, the best first."""


def rank_models(offers: UserOffers, query: ModelQuery) -> ModelRanking:
    """Match a request against every model runtime, and order the matches."""
    verdicts = [
        Verdict(machine, offer, choose_model(offer, query))
        for machine, offer in model_offers(offers.by_preference(), offers.hosted)
        if query.runtime in (None, offer.id)
    ]
    matches = [
        (one, one.outcome)
        for one in verdicts
        if one.is_online and isinstance(one.outcome, Candidate)
    ]
    if len(matches) > 1:
        _sort(matches, offers.user, query)
    choices = tuple(
        RuntimeChoice(verdict.offer.id, found.name, found.cost_class, verdict.machine_id)
        for verdict, found in matches
    )
    return ModelRanking(query, offers, verdicts, choices)


def model_offers(
    machines: list[MachineInfo], hosted: MachineOffers
) -> Iterator[tuple[MachineInfo | None, RuntimeOffer]]:
    """Yield each offer of a model runtime with its machine, which is None for the hub."""
    for machine in (*machines, None):
        report: MachineInfo | MachineOffers = machine or hosted
        withheld = {one.id for one in report.withheld}
        for offer in report.offers:
            if offer.family == "model" and offer.id not in withheld:
                yield machine, offer


def _sort(matches: list[tuple[Verdict, Candidate]], user: str, query: ModelQuery) -> None:
    """Order matches so that a user's requests go to one model, on any machine that has it.

    Machines come in an order that changes with every lease and request, which is kept only among
    those with the same model. Each user has a fixed order of them for choosing between models.
    """

    def group(verdict: Verdict, found: Candidate) -> tuple[int, str, str]:
        owner = int(verdict.machine.shared) if verdict.machine else 2
        return owner, verdict.offer.id, found.name

    def fixed_order(match: tuple[Verdict, Candidate]) -> bytes:
        return hashlib.sha256(f"{match[0].machine_id} {user}".encode()).digest()

    places: dict[tuple[int, str, str], int] = {}
    for match in sorted(matches, key=fixed_order):
        places.setdefault(group(*match), len(places))

    def rank(match: tuple[Verdict, Candidate]) -> tuple[object, ...]:
        found, key = match[1], group(*match)
        place = query.accept.index(found.cost_class)
        if found.cost_class not in METERED:
            return place, query.needs.doubts(found.model), found.is_stand_in, key[0], places[key]
        # Neither a doubt nor a stand-in moves a request to a metered runtime that may be dearer.
        price = price_of(found.model, query.needs) if query.model and not query.runtime else 0
        return place, NO_DOUBTS, price, key[0], places[key]

    matches.sort(key=rank)
