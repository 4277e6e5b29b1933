"""Tracking a run's tokens and cost from Claude Code's running totals."""

import msgspec

from soba.core.results import Usage
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code.control_protocol import ClaudeControlChannel, Json


class ClaudeUsageTracker:
    """Turns Claude Code's running totals into the usage and cost of each model request."""

    def __init__(
        self, bridge: AgentBridge, channel: ClaudeControlChannel, *, metered: bool
    ) -> None:
        self._bridge = bridge
        self._channel = channel
        self._metered = metered
        self._request_counts: Json = {}
        self._reported = Usage()
        """The usage reported since the last `result` message."""
        self.thread_cost = bridge.thread.totals.get("cost", 0.0) if bridge.thread else 0.0
        """The cost in dollars of all the thread's runs so far."""

    async def load_thread_cost(self) -> None:
        """Ask Claude Code what a resumed thread has cost so far.

        A process that was cut short may have saved a different total from the last one seen.
        """
        if self._bridge.thread and (total := await self._fetch_thread_cost()) is not None:
            self.thread_cost = total

    async def record_stream_event(self, event: Json) -> None:
        """Track a request's tokens, and report them if it ends in tool calls.

        Any other request is followed by a `result` message, and reported by `record_result`.
        """
        match event:
            case {"type": "message_start", "message": {"usage": dict(counts)}}:
                self._request_counts = counts
            case {"type": "message_delta", "usage": dict(counts)}:
                usage = _parse_usage(self._request_counts | {k: v for k, v in counts.items() if v})
                self._bridge.context_tokens = usage.input_tokens + usage.output_tokens
                if event["delta"].get("stop_reason") == "tool_use":
                    self._reported += usage
                    self._report(usage, await self._fetch_thread_cost())

    def record_result(self, result: Json) -> None:
        """Report the usage and cost in a `result` message that have not been reported yet."""
        turn_counts, reported_counts = map(
            msgspec.structs.astuple, (_parse_usage(result["usage"]), self._reported)
        )
        unreported = Usage(
            *(max(0, a - b) for a, b in zip(turn_counts, reported_counts, strict=True))
        )
        self._reported = Usage()
        total = result.get("total_cost_usd")
        if unreported != Usage() or (self._metered and (total or 0) > self.thread_cost):
            self._report(unreported, total)

    async def _fetch_thread_cost(self) -> float | None:
        if not self._metered:
            return None
        match await self._channel.call("get_usage"):
            case {"session": {"total_cost_usd": float(total) | int(total)}}:
                return total
        return None

    def _report(self, usage: Usage, total: float | None) -> None:
        """Report usage with its cost: 0 on a subscription, though Claude Code quotes a price."""
        cost = None if self._metered else 0.0
        if self._metered and total is not None:
            cost, self.thread_cost = max(0.0, total - self.thread_cost), total
        self._bridge.usage(usage, cost)


def _parse_usage(counts: Json) -> Usage:
    read = counts.get("cache_read_input_tokens") or 0
    written = counts.get("cache_creation_input_tokens") or 0
    return Usage(
        input_tokens=(counts.get("input_tokens") or 0) + read + written,
        output_tokens=counts.get("output_tokens") or 0,
        cached_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=(counts.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
    )
