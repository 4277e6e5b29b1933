"""A run's tokens and cost, from Claude Code's running totals."""

import msgspec

from soba.core.results import Usage
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code.control_protocol import ControlChannel, Json


class ClaudeUsageTracker:
    def __init__(self, bridge: AgentBridge, channel: ControlChannel, *, metered: bool) -> None:
        self._bridge = bridge
        self._channel = channel
        self._metered = metered
        self._request: Json = {}
        self._reported = Usage()
        """Since the last `result`."""
        self.total = bridge.thread.totals.get("cost", 0.0) if bridge.thread else 0.0
        """Dollars, over all the runs of the thread."""

    async def open(self) -> None:
        """A process that was cut short may have saved another total than the last one seen."""
        if self._bridge.thread and (total := await self._ask()) is not None:
            self.total = total

    async def count(self, event: Json) -> None:
        """Report each request that calls tools. One that does not is followed by `result`."""
        match event:
            case {"type": "message_start", "message": {"usage": dict(counts)}}:
                self._request = counts
            case {"type": "message_delta", "usage": dict(counts)}:
                usage = _usage(self._request | {k: v for k, v in counts.items() if v})
                self._bridge.context_tokens = usage.input_tokens + usage.output_tokens
                if event["delta"].get("stop_reason") == "tool_use":
                    self._reported += usage
                    self._report(usage, await self._ask())

    def close(self, result: Json) -> None:
        whole, seen = map(msgspec.structs.astuple, (_usage(result["usage"]), self._reported))
        rest = Usage(*(max(0, a - b) for a, b in zip(whole, seen, strict=True)))
        self._reported = Usage()
        total = result.get("total_cost_usd")
        if rest != Usage() or (self._metered and (total or 0) > self.total):
            self._report(rest, total)

    async def _ask(self) -> float | None:
        if not self._metered:
            return None
        match await self._channel.call("get_usage"):
            case {"session": {"total_cost_usd": float(total) | int(total)}}:
                return total
        return None

    def _report(self, usage: Usage, total: float | None) -> None:
        """It quotes list prices even on a subscription, where nothing more is paid."""
        cost = None if self._metered else 0.0
        if self._metered and total is not None:
            cost, self.total = max(0.0, total - self.total), total
        self._bridge.usage(usage, cost)


def _usage(counts: Json) -> Usage:
    read = counts.get("cache_read_input_tokens") or 0
    written = counts.get("cache_creation_input_tokens") or 0
    return Usage(
        input_tokens=(counts.get("input_tokens") or 0) + read + written,
        output_tokens=counts.get("output_tokens") or 0,
        cached_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=(counts.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
    )
