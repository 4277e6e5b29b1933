"""Handing a run that has a check to the next runtime, when the current one cannot finish it.

The next one gets the user's words, the files as they are and the check's output. It gets nothing
that the last one said or thought in the run, as a weaker model's notes mislead a stronger one.
"""

from collections import deque
from collections.abc import Sequence

from soba.core.capsule import CompactionCapsule
from soba.core.events import Notice
from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.results import CHECK_FAILED
from soba.core.text import head_and_tail
from soba.engine.compaction.capsule_builder import labelled_words
from soba.engine.compaction.handoff import summarize_without_model
from soba.engine.environment_facts import quote
from soba.engine.recall import RecallTool
from soba.engine.run import Run, RunOutcome
from soba.engine.run_context import RunContext
from soba.engine.run_environment import RunEnvironment
from soba.engine.run_result import changes_and_checks, runtime_receipt
from soba.engine.verification import Verifier

_REASONS = {
    CHECK_FAILED: "did not pass the check",
    "stalled": "stalled",
    "empty_reply": "stalled",
    "max_turns": "reached the limit on turns",
}
"""The codes of the outcomes on which a run moves on, each with its words for the user."""
_MAX_PATH_BYTES = 4000
_TAKE_OVER = (
    "[Soba: Another model worked on this task, and did not finish it. {files} Do the task. "
    "Soba runs a check of the user's when you answer. Do not weaken it or its tests.]"
)
_CHANGED = (
    "Since the task began it has changed {paths}. They are as it left them, and may be wrong."
)


class CheckHandoff:
    """Moves one run to the next runtime, and rewrites the conversation for it."""

    def __init__(self, environment: RunEnvironment, run: Run, recall: RecallTool) -> None:
        self._environment = environment
        self._run = run
        self._recall = recall
        self._capsule: CompactionCapsule | None = None
        self._earlier: list[Message] = []
        """With `_capsule`, the conversation before the run."""
        self._task: list[Message] = []
        """The task and the notes that go with it, and later what the user has added."""
        self._messages_since_task = 0

    def keep_task(self) -> None:
        """Note the conversation as it is, with the task last, and follow it from now on."""
        conversation = self._environment.conversation
        body = conversation.body
        replies = (n for n in reversed(range(len(body))) if not isinstance(body[n], UserMessage))
        start = next(replies, -1) + 1
        self._capsule, self._earlier, self._task = conversation.capsule, body[:start], body[start:]
        conversation.on_add = self._observe

    async def move_on(self, outcome: RunOutcome, context: RunContext, verifier: Verifier) -> bool:
        """Move the run on if `outcome` calls for that, and say whether it has moved."""
        run, environment = self._run, self._environment
        code = outcome.error.code if outcome.error else ""
        can_fix = environment.permissions and environment.permissions.level.can_write
        if code not in _REASONS or run.stopping or not can_fix:
            return False
        if code == CHECK_FAILED and not verifier.has_used_all_attempts:
            return False  # the check itself is at fault, as when it is denied
        leaving = runtime_receipt(environment, run, outcome)
        why = f"{leaving.runtime} {_REASONS[code]}"
        if (limit := await context.limit_before_restart()) and limit.error:
            return self._stay(why, limit.error.message)
        if not await environment.hand_off(why):
            return self._stay(why, "No other runtime matches. `soba route` says why.")
        run.change_runtime(leaving)
        run.text = run.answer = ""
        self._rewrite_conversation(can_recall=context.can_recall)
        report = await verifier.start_over()
        environment.conversation.add(run.handoff_note(self._take_over_note(), report))
        run.has_acted = False  # running the check was Soba's doing
        return True

    def close(self) -> None:
        """Stop following the conversation, and let later runs recall all of it."""
        self._environment.conversation.on_add, self._recall.withheld = None, range(0)

    def _stay(self, why: str, obstacle: str) -> bool:
        message = f"{why}, and the run cannot be handed off. {obstacle}"
        self._run.emit(Notice(code="no_handoff", message=message, level="warning"))
        return False

    def _observe(self, message: Message) -> None:
        self._messages_since_task += 1
        if isinstance(message, UserMessage) and (message.author == "user" or message.shared_output):
            self._task.append(message)
        elif isinstance(message, ToolMessage) and message.effect and message.effect.user_message:
            self._task.append(UserMessage(labelled_words(message.effect.user_message)))

    def _rewrite_conversation(self, *, can_recall: bool) -> None:
        conversation = self._environment.conversation
        capsule, earlier = self._capsule, self._earlier
        if capsule or (earlier and not _is_from_app(earlier)):
            window = self._environment.runtime.context_window
            summary, capsule = summarize_without_model(capsule, earlier, window, can_recall)
            earlier = [summary]
        conversation.rewrite([*earlier, *self._task], capsule)
        archived = (number for number, _ in conversation.log.archive())
        if numbers := deque(archived, self._messages_since_task):
            self._recall.withheld = range(numbers[0], numbers[-1] + 1)

    def _take_over_note(self) -> str:
        changed = changes_and_checks(self._environment, self._run)[0]
        paths = head_and_tail(", ".join(map(quote, changed)), _MAX_PATH_BYTES)
        files = _CHANGED.format(paths=paths) if changed else "It changed no file."
        return _TAKE_OVER.format(files=files)


def _is_from_app(messages: Sequence[Message]) -> bool:
    """Whether these are an app's opening messages and plain answers, which a capsule would cut."""
    replies = (message for message in messages if isinstance(message, AssistantMessage))
    is_plain = not any(reply.calls or reply.reasoning or reply.echo for reply in replies)
    return is_plain and isinstance(messages[0], UserMessage) and messages[0].from_app
