"""A model that makes room in the conversation before each request."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from soba.core.accounting import BYTES_PER_TOKEN
from soba.core.capsule import Capsule
from soba.core.errors import ModelError
from soba.core.events import CompactionFinished, CompactionStarted, Emit, Notice, Trigger
from soba.core.messages import AssistantMessage, Message, UserMessage
from soba.core.protocols import Model, ModelReply, ModelRequest
from soba.engine.compaction import capsule as capsules
from soba.engine.compaction import history
from soba.engine.compaction.limits import CompactionLimits
from soba.engine.compaction.summarizer import write_notes
from soba.engine.compaction.token_estimator import TokenEstimator, encoded_size
from soba.engine.run_context import RunContext

_SOFT: tuple[Trigger, ...] = ("threshold", "milestone", "turn_complete")

# The log keeps more of a capsule than a small window can show, for a later and larger one.
_LOGGED_CAPSULE_BYTES = 64 << 10
_MOST_CAPSULE_TOKENS = 24_000
_RECALL_TOKENS = 150
_NOTES_TOKENS = 200


class _Plan(Struct, frozen=True):
    """What a capsule would replace, and what would follow it."""

    old: Sequence[Message]
    recent: Sequence[Message]
    room: int
    """The capsule's tokens."""


class Compactor:
    """A wrapper around a model that compacts the run's conversation whenever that is due.

    What it sends is the context's request as it stands afterwards.
    """

    def __init__(
        self,
        model: Model,
        context: RunContext,
        gauge: TokenEstimator,
        limits: Callable[[], CompactionLimits],
    ) -> None:
        """`limits` is asked each time, as the user can change them during a run."""
        self.gauge = gauge
        self._limits = limits
        self._model = model
        self._context = context
        self._conversation = context.conversation
        self._can_recall = context.can_recall
        self._quiet_until = 0
        """Soft triggers wait for this many tokens after one that did not pay off."""

    @property
    def limits(self) -> CompactionLimits:
        return self._limits()

    @property
    def context_window(self) -> int:
        return self._model.context_window

    @property
    def max_output(self) -> int:
        return self._model.max_output

    async def complete(self, request: ModelRequest, emit: Emit) -> ModelReply:
        self._follow_server(request, emit)
        if trigger := self._due(request := self._context.request()):
            await self.compact(trigger, request, emit)
        window = self.context_window
        try:
            return await self._send(emit)
        except ModelError as error:
            if error.code != "overflow" or self.limits.broken:
                raise
            # Once the refusal has named the real window, asking for less output may be enough.
            learnt = self.context_window < window
            if not learnt and self._too_large():
                raise
            if not (await self.compact("overflow", self._context.request(), emit) or learnt):
                raise
        return await self._send(emit)

    async def compact(self, trigger: Trigger, request: ModelRequest, emit: Emit) -> bool:
        """Make room, and say whether any was made."""
        limits, gauge = self.limits, self.gauge
        before = gauge.effective(request)
        # A refusal shows that the window is smaller than it was thought to be, but not by how much.
        ceiling = min(limits.hard, before * 2 // 3) if trigger == "overflow" else limits.hard
        plan = self._plan(trigger, request, ceiling)
        # Both sides of a comparison are estimates, and are then scaled to the provider's count.
        ratio = before / gauge.estimate(request)

        def size(messages: Sequence[Message]) -> int:
            return gauge.estimate(request, messages) + _RECALL_TOKENS

        def pays(tokens: int) -> bool:
            after = int(tokens * ratio)
            return limits.worthwhile(before, after) if trigger in _SOFT else after < before

        conversation = self._conversation
        start = bool(conversation.capsule)
        stubs = [
            *request.messages[:start],
            *history.stub_results(plan.old, can_recall=self._can_recall),
            *plan.recent,
        ]
        roomy = size(stubs) * max(1, ratio) <= min(limits.soft, ceiling) * 0.7
        if trigger != "manual" and roomy and pays(size(stubs)):
            emit(CompactionStarted(trigger=trigger, tokens=before))
            return self._commit(trigger, before, stubs, conversation.capsule, emit)

        earlier = conversation.capsule or Capsule()
        capsule = capsules.merge_history(earlier, plan.old)
        expected = size(self._with_capsule(capsule, plan))
        if not pays(expected + _NOTES_TOKENS * (trigger in _SOFT and not earlier.notes)):
            return False
        emit(CompactionStarted(trigger=trigger, tokens=before))
        if plan.old:
            capsule = await self._with_notes(capsule, earlier, plan.old, ceiling, emit)
        messages = self._with_capsule(capsule, plan)
        if trigger in _SOFT and not pays(size(messages)):
            self._quiet_until = before + limits.least_gain
            emit(CompactionFinished(trigger=trigger, method="none", before=before, after=before))
            return False
        return self._commit(trigger, before, messages, capsule, emit)

    def _due(self, request: ModelRequest) -> Trigger | None:
        limits, tokens = self.limits, self.gauge.effective(request)
        if limits.broken:
            return None
        if tokens > limits.hard:
            return "hard_limit"
        if not limits.settings.auto or tokens < max(limits.least_used, self._quiet_until):
            return None
        if tokens >= limits.soft:
            return "threshold"
        capsule, settings = self._conversation.capsule or Capsule(), limits.settings
        if settings.compact_on_milestone and history.finishes_a_step(
            request.messages, capsule.plan
        ):
            return "milestone"
        if settings.compact_on_turn_complete and history.follows_an_answer(request.messages):
            return "turn_complete"
        return None

    def _too_large(self) -> str:
        tokens = self.gauge.effective(self._context.request())
        most = self.limits.window if self.limits.broken else self.limits.hard
        return f"about {tokens} tokens, and this model has room for {most}" if tokens > most else ""

    async def _send(self, emit: Emit) -> ModelReply:
        if excess := self._too_large():
            advice = (
                "Compaction is disabled: correct its settings, or start a new session."
                if self.limits.broken
                else "Shorten the task, or use a model with a larger window."
            )
            raise ModelError("overflow", f"The request would be {excess}. {advice}")
        request = self._context.request()
        reply = await self._model.complete(request, emit)
        # After the server's compaction, its count is still that of the whole history.
        if reply.usage and reply.usage.input_tokens and not reply.message.compacts:
            self.gauge.note(request, reply.usage.input_tokens)
        return reply

    def _follow_server(self, request: ModelRequest, emit: Emit) -> None:
        """What the server has compacted becomes a capsule, for resuming and for other models."""
        body = self._conversation.body
        marks = (n for n, m in enumerate(body) if isinstance(m, AssistantMessage) and m.compacts)
        if not (start := max(marks, default=0)):
            return
        before = self.gauge.effective(request)
        emit(CompactionStarted(trigger="server", tokens=before))
        capsule = capsules.merge_history(self._conversation.capsule or Capsule(), body[:start])
        capsule = replace(capsule, notes_missing=True)
        plan = _Plan(body[:start], body[start:], min(_MOST_CAPSULE_TOKENS, self.limits.hard // 4))
        self._commit("server", before, self._with_capsule(capsule, plan), capsule, emit)

    def _plan(self, trigger: Trigger, request: ModelRequest, ceiling: int) -> _Plan:
        gauge, body = self.gauge, self._conversation.body
        free = max(0, ceiling - gauge.estimate(request, []) - _RECALL_TOKENS)
        room = min(_MOST_CAPSULE_TOKENS, free * 2 // 5)
        # A long task gets room of its own, at the cost of recent history, while some is left.
        if body and not isinstance(body[-1], UserMessage):
            whole = capsules.merge_history(self._conversation.capsule or Capsule(), body)
            task = int(capsules.open_task_size(whole) * gauge.scale) // BYTES_PER_TOKEN
            room = max(room, min(task + room // 2, free * 3 // 4))
        keep = min(self.limits.keep, free - room)
        if trigger in ("manual", "overflow"):
            keep = min(keep, gauge.of(body) // 4)
        start = history.recent_start(body, keep, gauge)
        recent = body[start:]
        # The last group alone can be too large. Its results are cut, and failing that it goes too;
        # but the user's latest words are sent whole or not at all.
        if gauge.of(recent) > free - room and not isinstance(body[-1], UserMessage):
            recent = history.truncate_results(
                recent,
                int((free - room) / gauge.scale) * BYTES_PER_TOKEN // 2,
                can_recall=self._can_recall,
            )
            if gauge.of(recent) > free - room:
                start, recent = len(body), []
        return _Plan(body[:start], recent, min(room, free - gauge.of(recent)))

    def _with_capsule(self, capsule: Capsule, plan: _Plan) -> list[Message]:
        fitted = capsules.fit(capsule, int(plan.room / self.gauge.scale) * BYTES_PER_TOKEN)
        return [
            UserMessage(capsules.render(fitted, can_recall=self._can_recall), author="soba"),
            *plan.recent,
        ]

    async def _with_notes(
        self, capsule: Capsule, earlier: Capsule, old: Sequence[Message], ceiling: int, emit: Emit
    ) -> Capsule:
        size = int(ceiling * 0.8 / self.gauge.scale) * BYTES_PER_TOKEN
        seconds = self.limits.settings.timeout_ms / 1000
        try:
            notes = await write_notes(self._model, earlier, old, size, seconds, emit)
        except ModelError as error:
            message = f"The capsule goes ahead without the model's notes. {error}"
            emit(Notice(code="no_notes", message=message, level="warning"))
            return replace(capsule, notes_missing=True)
        return replace(capsule, notes=notes, notes_missing=False)

    def _commit(
        self,
        trigger: Trigger,
        before: int,
        messages: list[Message],
        capsule: Capsule | None,
        emit: Emit,
    ) -> bool:
        stubs = capsule is self._conversation.capsule
        if capsule and not stubs:
            capsule = capsules.fit(capsule, encoded_size(messages[0].text) + _LOGGED_CAPSULE_BYTES)
        self._conversation.rewrite(messages, capsule)
        self.gauge.forget()
        self._quiet_until = 0
        after = self.gauge.effective(self._context.request())
        emit(
            CompactionFinished(
                trigger=trigger, method="stubs" if stubs else "capsule", before=before, after=after
            )
        )
        return True
