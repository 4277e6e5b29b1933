"""Reduces a run's result, a completion's last chunk or a refusal to one `Ending`."""

import msgspec

from soba.core.hub_protocol import CompletionChunk
from soba.core.offers import RuntimeChoice
from soba.core.results import Result
from soba.gateway.error_chunks import read_error
from soba.hub.database import DatabaseUnavailable
from soba.hub.ending_causes import PROVIDER_FAILURES, Ending, known_ending
from soba.hub.errors import ApiError
from soba.hub.machines import HOSTED
from soba.hub.runs import RunRow

HOSTED_BUDGET = Ending("budget")
"""Either the app's budget or its user's. `HealthRecorder` finds out which."""

_ALIASES = {
    "context_length_exceeded": "overflow",
    "insufficient_quota": "quota",
    "model_not_found": "not_found",
    "config": "runtime",
    "unavailable": "runtime",
    "unconfirmed": "machine_lost",
    **dict.fromkeys(("max_turns", "max_cost", "max_run_minutes", "output_limit"), "limit"),
}
_MODEL_CODES = (*PROVIDER_FAILURES, "overflow", "refused", "no_tool_call", "invalid_request")
_MACHINE_CODES = (*_MODEL_CODES, "busy", "machine_lost", "overrun", "internal", "grant_changed")
_BY_STATUS = {402: "quota", 404: "not_found", 408: "timeout", 429: "rate_limit"}
_HUB_CAUSES = frozenset(
    (
        *("rate_limit_exceeded", "revoked_key", "app_budget", "user_budget", "budget_reserved"),
        *("no_provider", "provider_withheld", "no_priced_model", "no_machine", "machine_offline"),
        *("queue_full", "draining", "database", "completed"),
    )
)
"""Only the hub can know of these, so a machine's word for one is not taken."""
_REFUSAL_CODES = (
    *("rate_limit_exceeded", "queue_full", "session_busy", "request_too_large", "draining"),
    "overflow",
)


def cause_of_result(result: Result) -> str:
    """Return the cause that a run's result states, which may be any text."""
    if result.status in ("completed", "cancelled", "stalled"):
        return result.status
    code = result.error.code if result.error else "other"
    return "other" if code in _HUB_CAUSES else _ALIASES.get(code, code)


def ending_of_run(run: RunRow) -> Ending:
    """Classify a run that has ended."""
    provider = run.runtime if run.machine_id == HOSTED else ""
    # A run that is erased has no result left.
    result = msgspec.json.decode(run.result, type=Result) if run.result else None
    cause = cause_of_result(result) if result else run.status
    if cause == "budget":
        return HOSTED_BUDGET if provider else Ending("grant_budget")
    if cause == "no_runtime" and not run.dispatched:  # it had a match, whose machine stayed away
        return Ending("machine_offline")
    return known_ending(cause, provider)


def ending_of_completion(choice: RuntimeChoice, last: CompletionChunk, is_budget: bool) -> Ending:
    """Classify a completion by its last chunk. `is_budget` is whether a budget refused it."""
    provider = choice.runtime if choice.machine == HOSTED else ""
    if not last.status or last.status < 400:
        return Ending("completed", provider)
    if is_budget and not provider:
        return Ending("grant_budget")
    if is_budget:
        return HOSTED_BUDGET if last.retry_after is None else Ending("budget_reserved")
    code = read_error(last)[1]
    if (last.status, code) == (401, "invalid_api_key"):  # a provider's 401 comes as `auth`
        return Ending("revoked_key")
    cause = _ALIASES.get(code, code)
    if cause not in (_MODEL_CODES if provider else _MACHINE_CODES):  # it is the provider's own code
        cause = _BY_STATUS.get(last.status, "server" if last.status >= 500 else "rejected")
    return known_ending(cause, provider)


def ending_of_refusal(error: ApiError) -> Ending:
    """Classify a run or a completion that the hub refused with an HTTP error."""
    if error.ending:
        return error.ending
    if isinstance(error, DatabaseUnavailable):
        return Ending("database")
    if (cause := _ALIASES.get(error.code, error.code)) in _REFUSAL_CODES:
        return Ending(cause)
    return Ending("invalid_request" if error.status < 500 else "internal")
