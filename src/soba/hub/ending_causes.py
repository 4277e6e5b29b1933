"""The fixed set of causes for which a run or a request ends, in an operator's words.

In a fix, `{app}` is the app's id and `{provider}` is the hosted provider's.
"""

from typing import NamedTuple


class Ending(NamedTuple):
    """Why a run or a request ended. It holds no content."""

    cause: str
    provider: str = ""
    """The hosted provider on which it happened, or empty."""


class Wording(NamedTuple):
    """A cause in plain words, and what to do about it. Without a fix, it is no problem."""

    summary: str
    fix: str = ""


_CHECK_PROVIDER = "Check the provider's status, and its address: `soba provider show {provider}`."
_ASK_OWNER = "The machine's owner can look into it with `soba-worker --status`."
_APP_HAS_IT = "The app has the details, in the error that it was given."

PROVIDER_FAILURES = {
    "auth": Wording(
        "The provider refused the hub's key",
        "On the hub, run `soba login {provider}`. If the key is in the hub's environment, "
        "replace it and restart the hub.",
    ),
    "connection": Wording("The provider could not be reached", _CHECK_PROVIDER),
    "timeout": Wording("The provider did not answer in time", _CHECK_PROVIDER),
    "server": Wording("The provider answered with a server error", _CHECK_PROVIDER),
    "cut_off": Wording("The provider's reply broke off", _CHECK_PROVIDER),
    "bad_response": Wording("The provider's reply could not be read", _CHECK_PROVIDER),
    "rate_limit": Wording(
        "The provider's rate limit was reached",
        "Ask the provider for a higher limit, or slow the app down: "
        "`soba hub app set {app} --rate-limit N`.",
    ),
    "quota": Wording(
        "The provider's credit or quota is spent", "Add credit or raise the quota at the provider."
    ),
    "not_found": Wording(
        "The provider does not know the model",
        "Compare the hub's configuration with `soba models --provider {provider}`.",
    ),
    "runtime": Wording("The hub could not open the provider", _CHECK_PROVIDER),
}
"""The causes that are a provider's fault, as they are worded for one of the hub's own."""

_ON_MACHINES = {
    "auth": Wording("A machine's runtime is signed out, or its key was refused", _ASK_OWNER),
    "connection": Wording("A machine could not reach its model", _ASK_OWNER),
    "timeout": Wording("A machine's model did not answer in time", _ASK_OWNER),
    "server": Wording("A machine's model answered with a server error", _ASK_OWNER),
    "cut_off": Wording("The reply of a machine's model broke off", _ASK_OWNER),
    "bad_response": Wording("The reply of a machine's model could not be read", _ASK_OWNER),
    "rate_limit": Wording(
        "A machine's provider reached its rate limit", "The app can try again later."
    ),
    "quota": Wording(
        "The credit or quota of a machine's provider is spent",
        "The machine's owner can add credit at the provider.",
    ),
    "not_found": Wording("A machine's provider does not know the model", _ASK_OWNER),
    "runtime": Wording("A machine's runtime could not run", _ASK_OWNER),
    "plan_limit": Wording(
        "A subscription reached its limit",
        "It resets by itself. Meanwhile, the app can accept another cost class.",
    ),
    "grant_budget": Wording(
        "The budget that a machine's owner set is spent",
        "The owner can raise it: `soba-worker grants set --monthly-budget USD`.",
    ),
    "grant_changed": Wording("A machine's owner narrowed its grant during the work"),
    "busy": Wording(
        "The machine had no free slot",
        "The app can send less at once, or you can add a shared machine: `soba hub pair {app}`.",
    ),
    "machine_lost": Wording(
        "The machine went away during the work",
        "Its owner should keep it awake and online, with `soba-worker` running.",
    ),
    "bad_events": Wording(
        "The run's events could not be stored",
        "The run may be too large, or Soba on the machine may need an update.",
    ),
}

_ANYWHERE = {
    "completed": Wording("Completed"),
    "cancelled": Wording("Cancelled"),
    "rate_limit_exceeded": Wording(
        "The app's rate limit was reached", "Raise it: `soba hub app set {app} --rate-limit N`."
    ),
    "revoked_key": Wording(
        "A revoked key is still in use",
        "Give the app a working key: `soba hub key create {app}`. "
        "If the app has one, someone else holds the old key, and is being refused.",
    ),
    "app_budget": Wording(
        "The app's monthly budget has too little left",
        "Raise it: `soba hub app set {app} --monthly-budget USD`.",
    ),
    "user_budget": Wording(
        "A user's monthly budget has too little left",
        "Raise it for every user: `soba hub app set {app} --user-budget USD`.",
    ),
    "budget_reserved": Wording(
        "Requests in flight had reserved the rest of a budget",
        "Have the app set a lower `max_tokens`, or raise the budget with `soba hub app set {app}`.",
    ),
    "no_provider": Wording(
        "The hub has no hosted provider",
        "Add a provider to the hub's configuration, and restart the hub.",
    ),
    "provider_withheld": Wording(
        "The provider was unavailable, and so was not offered",
        "The provider's state and the hub's log say why. See `soba provider show {provider}`.",
    ),
    "no_priced_model": Wording(
        "The provider has no model with a known price",
        "Give its models `pricing` in the hub's configuration, and restart the hub.",
    ),
    "no_machine": Wording(
        "No machine is paired for the user",
        "The user can connect one from the app's sign-in link. "
        "For a machine that serves every user, run `soba hub pair {app}`.",
    ),
    "machine_offline": Wording(
        "The user's machine is offline",
        "Its owner can start `soba-worker` on it. "
        "The app can also wait with `wait_seconds`, or accept `hosted`.",
    ),
    "no_runtime": Wording(
        "No runtime matched the request",
        "The error's `passed_over` tells the app why each runtime was left out. "
        "Check the model and the cost classes that it asks for, and what machines withhold.",
    ),
    "queue_full": Wording(
        "The queue of waiting runs is full",
        "The app can start fewer runs at once, or you can add a shared machine: "
        "`soba hub pair {app}`.",
    ),
    "session_busy": Wording(
        "The session already had a run", "The app must wait for a session's run to end."
    ),
    "invalid_request": Wording("The app's request was not valid", _APP_HAS_IT),
    "request_too_large": Wording(
        "The app's request was too large", "The app can upload large files with `POST /v1/files`."
    ),
    "overflow": Wording(
        "The conversation did not fit the model's context window",
        "The app can send less, or ask for a model with a larger window.",
    ),
    "overrun": Wording("The app read a stream too slowly", "The app must read as the reply comes."),
    "rejected": Wording("The model's provider rejected the request", _APP_HAS_IT),
    "refused": Wording("A content filter or a usage policy refused the request", _APP_HAS_IT),
    "empty_reply": Wording("The model gave an empty reply", "The app can ask for another model."),
    "no_tool_call": Wording(
        "The model did not make the tool call that was required",
        "The app can ask for another model.",
    ),
    "invalid_output": Wording(
        "The answer did not fit the app's schema",
        "The app can simplify the schema, or ask for another model.",
    ),
    "check_failed": Wording("The run's check did not pass", _APP_HAS_IT),
    "input_files": Wording("The run's files could not be delivered", _APP_HAS_IT),
    "limit": Wording(
        "The run reached its limit on turns, cost, time or output",
        "The app sets `max_turns` and `max_cost`. Other limits are in the `limits` setting of the "
        "machine or the hub that ran it.",
    ),
    "stalled": Wording("The run made no progress", "The app can ask for another model."),
    "hub_lost": Wording(
        "The hub stopped during the work",
        "Stop replicas with SIGTERM, and give them a longer `--drain-seconds`.",
    ),
    "draining": Wording(
        "The request reached a replica that was stopping",
        "Have the load balancer check `/readyz`. The app can try again.",
    ),
    "database": Wording("The hub could not reach its database", "The hub's log says why."),
    "internal": Wording("Soba met a fault", "The log of the hub or of the machine says where."),
    "other": Wording("It failed for another reason", _APP_HAS_IT),
}


def known_ending(cause: str, provider: str = "") -> Ending:
    """Return an ending whose cause is in the fixed set, whatever text `cause` is."""
    is_known = cause in _ANYWHERE or cause in (PROVIDER_FAILURES if provider else _ON_MACHINES)
    return Ending(cause if is_known else "other", provider)


def wording_of(ending: Ending) -> Wording:
    """Return an ending's words. A cause that a later release has stored is `other`."""
    by_place = PROVIDER_FAILURES if ending.provider else _ON_MACHINES
    return by_place.get(ending.cause) or _ANYWHERE.get(ending.cause, _ANYWHERE["other"])
