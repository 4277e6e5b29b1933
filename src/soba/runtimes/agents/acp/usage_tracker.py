"""Tracking a run's tokens and cost from what an ACP agent reports."""

import math

from soba.core.results import Usage
from soba.runtimes.agents.acp.calls import Json
from soba.runtimes.agents.agent_bridge import AgentBridge


class AcpUsageTracker:
    """Reports the usage of each prompt. The protocol has none for a single model request."""

    def __init__(self, bridge: AgentBridge, *, metered: bool) -> None:
        self.thread_cost = bridge.thread.totals.get("cost", 0.0) if bridge.thread else 0.0
        """The dollars that the agent's session had cost at the last report."""
        self._bridge = bridge
        self._metered = metered
        self._latest_cost = self.thread_cost

    def record_update(self, update: Json) -> None:
        """Note how full the window is, and what the session has cost, if `update` says so."""
        if update.get("sessionUpdate") != "usage_update":
            return
        self._bridge.context_tokens = _count(update, "used")
        match update.get("cost"):
            case {"currency": "USD", "amount": int(cost) | float(cost)} if math.isfinite(cost):
                self._latest_cost = cost

    def report(self, result: Json) -> None:
        """Report what a prompt has used, given its result, which is empty if it had none."""
        added, self.thread_cost = self._latest_cost - self.thread_cost, self._latest_cost
        # Agents say 0 for a model whose price they do not know.
        cost = (added if added > 0 else None) if self._metered else 0.0
        self._bridge.usage(_parse_usage(result.get("usage") or {}), cost)


def _parse_usage(counts: Json) -> Usage:
    given, produced = _count(counts, "inputTokens"), _count(counts, "outputTokens")
    read, written = _count(counts, "cachedReadTokens"), _count(counts, "cachedWriteTokens")
    thought = _count(counts, "thoughtTokens")
    # Only the total shows whether an agent counts cached and reasoning tokens apart.
    if _count(counts, "totalTokens") > given + produced:
        given, produced = given + read + written, produced + thought
    return Usage(
        input_tokens=given,
        output_tokens=produced,
        cached_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=thought,
    )


def _count(fields: Json, name: str) -> int:
    value = fields.get(name)
    return value if isinstance(value, int) and 0 < value < 10**12 else 0
