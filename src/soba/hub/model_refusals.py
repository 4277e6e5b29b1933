"""The errors that tell an app why no model can answer its request, and what to do about it."""

from collections.abc import Iterator

from soba.config.runtime_registry import RUNTIMES
from soba.core.hub_responses import MachineInfo
from soba.core.offers import MachineOffers, RejectedRuntime
from soba.hub.errors import ApiError
from soba.hub.machines import HOSTED
from soba.hub.model_ranking import ModelRanking, Verdict, model_offers
from soba.hub.no_match_causes import (
    NO_MACHINE,
    NO_PROVIDER,
    cause_of_no_match,
    lacks_provider,
)
from soba.routing.match import embedding_models
from soba.routing.model_match import Candidate, Mismatch, find_model

_MAX_LISTED = 8
_HOW_TO_PAIR = (
    "To pair one, get a code from POST /v1/users/{user}/link, and run "
    "`soba-worker connect URL CODE` on it. To ask for another user, send the Soba-User header."
)


def agent_runtime(runtime: str) -> ApiError:
    """Return the refusal of a runtime such as Claude Code."""
    message = f"{runtime} has its own loop, and cannot serve here. Use soba.run() or /v1/runs."
    return ApiError(400, "agent_runtime", message)


def unnamed_embedding_model(ranking: ModelRanking) -> ApiError:
    """Return the refusal of `auto` or a bare runtime for embeddings."""
    names = {
        f"{one.offer.id}/{model.id}": None
        for one in ranking.verdicts
        for model in one.offer.embedding_models
    }
    message = (
        "Name an embedding model, as vectors from different models cannot be compared. "
        f"This user has: {', '.join(list(names)[:_MAX_LISTED]) or 'none'}."
    )
    return ApiError(400, "invalid_request", message)


def ambiguous_embedding_model(name: str, full_names: list[str]) -> ApiError:
    """Return the refusal of a bare name that several runtimes list."""
    message = (
        f"Several runtimes list `{name}`, and their vectors may not be comparable. "
        f"Name one of: {', '.join(full_names[:_MAX_LISTED])}."
    )
    return ApiError(400, "ambiguous_model", message)


def no_match(name: str, ranking: ModelRanking) -> ApiError:
    """Return the error for a request whose `model` is `name`, and which nothing can answer."""
    refused = [(one, one.outcome) for one in ranking.verdicts if isinstance(one.outcome, Mismatch)]
    too_small = [why for one, why in refused if why.cause == "size" and one.is_online]
    if too_small:
        largest = max(too_small, key=lambda why: (why.model and why.model.context_window) or 0)
        message = f"{largest.reason} Shorten the conversation."
        return ApiError(400, "context_length_exceeded", message)
    has_name = [why for _, why in refused if why.cause != "absent"]
    is_waiting = any(isinstance(one.outcome, Candidate) for one in ranking.verdicts)
    if has_name and not is_waiting and all(why.cause == "kind" for why in has_name):
        return ApiError(400, "wrong_model_type", has_name[0].reason)
    rejected = list(_passed_over(ranking))
    # The reasons that bear on the request. `passed_over` also has those of unrelated runtimes.
    reasons = dict.fromkeys(
        (f"{one.runtime}: " if one.runtime != "*" else "") + f"{one.reason.rstrip('.')}."
        for one, is_relevant in rejected
        if is_relevant
    )
    user, accept = ranking.offers.user, ", ".join(ranking.query.accept)
    sentences = [
        f"No runtime matches `{name}` for the user `{user}` within the cost classes {accept}.",
        *dict.fromkeys(_advice(name, ranking)),
        *reasons,
        _HOW_TO_PAIR if (NO_MACHINE, True) in rejected else "",
    ]
    runtimes = [ranking.query.runtime] if ranking.query.runtime else None
    ending = cause_of_no_match(
        ranking.offers, ranking.query.accept, runtimes, matches_offline=is_waiting
    )
    return ApiError(
        409,
        "no_runtime",
        " ".join(filter(None, sentences)),
        # A client's retries can help only if a machine is about to reconnect.
        should_retry=None if is_waiting else False,
        ending=ending,
        passed_over=tuple(one for one, _ in rejected),
    )


def _advice(name: str, ranking: ModelRanking) -> Iterator[str]:
    """Yield each single change that would let the request be answered."""
    query = ranking.query
    for verdict in ranking.verdicts:
        outcome = verdict.outcome
        if isinstance(outcome, Candidate):
            if verdict.machine:
                yield f"Start `soba-worker` on {verdict.machine.name}, which has a match."
        elif outcome.cause == "cost_class" and outcome.model and verdict.is_online:
            needed = outcome.model.cost_class or verdict.offer.cost_class
            yield (
                f"`{verdict.offer.id}/{outcome.model.id}` matches, but is {needed}: "
                f"to use it, send the header `Soba-Accept: {needed}`."
            )
    if query.runtime:
        for _, offer in model_offers(ranking.offers.machines, ranking.offers.hosted):
            models = embedding_models(offer) if query.needs.embeddings else offer.models
            if model := find_model(offer, models, name):
                yield (
                    f"`{query.runtime}` is a runtime here. "
                    f"For the model that {offer.id} lists, send `{offer.id}/{model.id}`."
                )
    elif query.model and all(_lacks_model(one) for one in ranking.verdicts):
        yield "No runtime lists that model or has that name. GET /v1/models lists the models."


def _lacks_model(verdict: Verdict) -> bool:
    return isinstance(verdict.outcome, Mismatch) and verdict.outcome.cause == "absent"


def _passed_over(ranking: ModelRanking) -> Iterator[tuple[RejectedRuntime, bool]]:
    """Yield every runtime's reason, and whether that runtime could have served the request."""
    offers, query = ranking.offers, ranking.query
    outcomes = {(one.machine_id, one.offer.id): one.outcome for one in ranking.verdicts}
    is_listed = not query.runtime and query.model and not all(map(_lacks_model, ranking.verdicts))
    hosted_matters = "hosted" in query.accept or bool(query.runtime)
    reports: dict[str, MachineInfo | MachineOffers] = {
        one.id: one for one in offers.machines if one.online
    }
    for machine, report in (reports | {HOSTED: offers.hosted}).items():
        withheld = {one.id for one in report.withheld}
        for offer in report.offers:
            if isinstance(outcome := outcomes.get((machine, offer.id)), Mismatch):
                yield RejectedRuntime(offer.id, outcome.reason, machine), True
            elif offer.id not in withheld:
                reason = "It is not a model runtime."
                if query.runtime not in (None, offer.id):
                    reason = "It is not among the runtimes asked for."
                yield RejectedRuntime(offer.id, reason, machine), False
        for one in report.withheld:
            may_have_it = hosted_matters if machine == HOSTED else not is_listed
            is_relevant = may_have_it and query.runtime in (None, one.id) and one.id not in RUNTIMES
            yield RejectedRuntime(one.id, f"{one.reason} Fix: {one.fix}", machine), is_relevant
    if lacks_provider(query.accept, offers.hosted):
        yield NO_PROVIDER, True
    if set(query.accept) == {"hosted"}:
        return
    for offline in offers.machines:
        if not offline.online:
            yield RejectedRuntime("*", f"{offline.name} is offline.", offline.id), True
    # With no machine, a runtime that the request names is one of the hub's providers.
    if not (offers.machines or query.runtime):
        yield NO_MACHINE, True
