"""The points of a run at which the user's hooks are called, and what their answers do to it."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from soba.core.errors import ActionDenied, HookBlocked
from soba.core.events import Notice
from soba.core.formatting import one_line
from soba.core.messages import ToolEffect
from soba.core.protocols import ToolResult
from soba.core.text import head_and_tail
from soba.engine.conversation import Conversation
from soba.engine.run import Run, RunOutcome, stopped
from soba.engine.user_hooks import HookAnswer, HookedCall, UserHooks

if TYPE_CHECKING:
    from soba.snapshots.tracker import ChangeTracker

MAX_STOP_BLOCKS = 8
_MIN_NOTE_BYTES = 600
_BLOCKED_STEERING = "[Soba: the user sent a message, and a hook blocked it. Continue without it.]"


class HookStages:
    """Calls the user's hooks for one run, and acts on their answers.

    What they have to tell the model goes to `Conversation.notes`, which every runtime delivers.
    """

    def __init__(
        self,
        hooks: UserHooks,
        run: Run,
        conversation: Conversation,
        tracker: "ChangeTracker | None",
        window: Callable[[], int],
    ) -> None:
        """`window` returns the model's context window, in tokens."""
        self._window = window
        self.has = hooks.has
        self.follows = hooks.follows
        self._hooks = hooks
        self._run = run
        self._conversation = conversation
        self._tracker = tracker
        self._stop_blocks = 0

    async def submit_prompt(self, prompt: str) -> None:
        """Show the hooks a run's task, before it joins the conversation. Raises HookBlocked."""
        answer = await self._hooks.submit_prompt(prompt)
        self._queue(answer.notes)
        if reason := answer.stop or answer.block:
            raise HookBlocked(f"The prompt was not sent. {reason}")

    async def check_steering(self, text: str) -> str | None:
        """Show the hooks what the user has typed during a run. Return what replaces it, if any."""
        try:
            await self.submit_prompt(text)
        except HookBlocked as error:
            self._notify(str(error))
            return _BLOCKED_STEERING
        return None

    async def before_call(self, call: HookedCall) -> HookAnswer:
        """Show the hooks a call that is about to run. Raises ActionDenied."""
        answer = HookAnswer()
        if not self._run.stopped_by_hook:
            answer = self._apply(await self._hooks.before_call(call))
        if (outcome := self._run.stopped_by_hook) and outcome.error:
            raise ActionDenied(outcome.error.message)
        if answer.block:
            raise ActionDenied(self._run.mask(answer.block))
        return answer

    async def after_call(self, call: HookedCall, result: ToolResult, response: Any) -> HookAnswer:
        """Show the hooks a call that has succeeded."""
        answer = self._apply(await self._hooks.after_call(call, result, response))
        if answer.block:
            self._notify(answer.block)
        return answer

    async def after_answer(self, text: str, changed: Sequence[str]) -> RunOutcome | None:
        """Run the Stop hooks. Return the run's outcome, or None if the model is to continue."""
        if not self.has("Stop"):
            await self._hooks.after_answer(text, (), again=False)  # any run in the background
            return RunOutcome("completed")
        if self._tracker:
            if self._tracker.counts_all_changes:  # what has changed so far is not the hooks' doing
                self._run.record_effect(await self._tracker.after_step())
            await self._tracker.before_hooks(changed)
        answer = await self._hooks.after_answer(text, changed, again=bool(self._stop_blocks))
        self._queue(answer.notes)
        if self._tracker:
            self._run.record_effect(effect := await self._tracker.after_step())
            self.tell_of_changes(effect, known=changed)
        self._conversation.add_notes(answer.versions)
        if answer.stop:
            self._notify(answer.stop)
        if answer.stop or not answer.block:
            return RunOutcome("completed")
        self._stop_blocks += 1
        if self._stop_blocks > MAX_STOP_BLOCKS:
            message = f"Stopped after {MAX_STOP_BLOCKS} more attempts. {answer.block}"
            return stopped("limit", HookBlocked.code, self._run.mask(message))
        self._notify(answer.block)
        return None

    def tell_of_changes(self, effect: ToolEffect, known: Collection[str]) -> None:
        """Name to the model the files that hooks have changed, besides those that it was shown."""
        skipped = {*known, *effect.ignored, "."}
        if others := [path for path in effect.changed if path not in skipped]:
            names = head_and_tail(", ".join(one_line(path, 200) for path in others), 2000)
            note = f"[Soba: a hook has changed {names}. Read a file again before you edit it.]"
            self._queue([note])

    async def before_compaction(self, *, manual: bool, focus: str = "") -> str:
        """Run the PreCompact hooks, and return their reason to block it, if they have one."""
        answer = self._apply(await self._hooks.before_compaction(manual=manual, focus=focus))
        return self._run.mask(answer.stop or answer.block)

    async def after_compaction(self) -> None:
        """Let the SessionStart hooks say again what compaction may have dropped."""
        self._apply(await self._hooks.after_compaction())

    async def start_over(self, *, is_summarized: bool) -> None:
        """Get ready for a runtime that takes over, and has none of the last one's conversation."""
        self._stop_blocks = 0
        if is_summarized:
            await self.after_compaction()

    def _apply(self, answer: HookAnswer) -> HookAnswer:
        self._queue(answer.notes)
        if answer.stop:
            outcome = stopped("failed", HookBlocked.code, self._run.mask(answer.stop))
            for run in (self._run, *self._run.ancestors):
                run.stopped_by_hook = outcome
        return answer

    def _queue(self, notes: Sequence[str]) -> None:
        for note in notes:
            # A byte for every two tokens is about a seventh of the window.
            room = max(_MIN_NOTE_BYTES, self._window() // (2 * len(notes)))
            self._conversation.notes.append(head_and_tail(self._run.mask(note), room))

    def _notify(self, message: str) -> None:
        self._run.emit(Notice(code="hook", message=head_and_tail(message, 1000), level="warning"))
