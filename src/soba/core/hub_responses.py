"""What a hub answers to an app, in the types that the hub and `soba.Hub` share.

The docstrings are published in the OpenAPI document.
"""

from typing import Any, Literal

from msgspec import Struct

from soba.core.models import CostClass
from soba.core.results import Result


class PairingLink(Struct):
    """A pairing code for a user's machine, and a sign-in URL for that user's pages."""

    code: str
    url: str
    expires_at: int


class PendingCall(Struct):
    """A call to one of the app's tools that the app has yet to answer."""

    call_id: str
    name: str
    arguments: dict[str, Any]


class RunState(Struct):
    """A run's progress, and its result once it has ended."""

    id: str
    session_id: str
    user: str
    state: str
    """`queued`, `running`, or the result's status."""
    machine: str | None
    runtime: str
    model: str | None
    cost_class: CostClass
    created_at: int
    last_seq: int
    result: Result | None
    waiting_for: Literal["machine", "slot", "tool", "approval"] | None = None
    """An offline `machine`, a `slot` on a busy one, the app's `tool`, or the owner's `approval`."""
    pending_calls: list[PendingCall] = []
    """The calls that wait for the app's answer, among the events up to `last_seq`."""
    metadata: dict[str, str] = {}
    """The labels that the run was started with."""
