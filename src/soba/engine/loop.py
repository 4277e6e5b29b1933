"""The loop: ask the model, do what it calls for, and repeat until it answers or a bound is met."""

import itertools

from soba.core.events import MessageFinished, Notice, UsageReported
from soba.core.messages import UserMessage
from soba.core.protocols import Model, ModelReply
from soba.core.results import Usage
from soba.engine import stall_detection
from soba.engine.run_context import RunContext, RunOutcome, stopped
from soba.engine.tool_executor import ToolExecutor

_NUDGE = "Your reply was empty. Go on with the task, or give your answer."


async def run_loop(model: Model, job: RunContext) -> RunOutcome:
    """Raises ModelError if the model cannot be had."""
    guard = stall_detection.StallDetector(job.bounds.stalled_turns)
    nudged = False
    for turns in itertools.count():
        if ending := bound_met(job, turns) or (job.may_go_on and await job.may_go_on()):
            return ending
        take_steering(job)
        reply = await model.complete(job.request(), job.emit)
        _take(reply, job)
        message = reply.message

        if message.calls:
            turn = ToolExecutor(job, message.calls, model.context_window - model.max_output)
            results = turn.refuse() if reply.truncated else await turn.run()
            verdict = guard.judge(message.calls, results)
            if verdict == "stop":
                return stopped("stalled", "stalled", "The model kept repeating the same calls.")
            if verdict == "warn":
                _tell(
                    job,
                    "stall",
                    stall_detection.WARNING,
                    "The model is repeating itself, and was told.",
                )
        elif reply.truncated:
            return stopped(
                "limit",
                "output_limit",
                f"The reply was cut off at {model.max_output} tokens. Raise --max-output-tokens, "
                "or --max-completion-tokens if that is set.",
            )
        elif message.text.strip():
            if not job.conversation.steering or bound_met(job, turns + 1):
                break
            continue
        elif nudged:
            return stopped("failed", "empty_reply", "The model gave an empty reply, twice.")
        else:
            _tell(job, "empty_reply", _NUDGE, "The model's reply was empty, so it is asked again.")
        nudged = not message.calls
    return RunOutcome("completed")


def take_steering(job: RunContext) -> None:
    while job.conversation.steering:
        text = job.conversation.steering.pop(0)
        job.conversation.add(UserMessage(text))
        job.emit(Notice(code="steered", message=text))


def bound_met(job: RunContext, turns: int) -> RunOutcome | None:
    bounds, spent = job.bounds, job.meter.cost
    if bounds.turns and turns >= bounds.turns:
        message = (
            f"Stopped at the limit of {bounds.turns} turn{'s' * (bounds.turns != 1)} (--max-turns)."
        )
        return stopped("limit", "max_turns", message)
    if bounds.cost and spent is None:
        message = "Stopped: the provider reports no usage, so the limit on cost cannot be kept."
        return stopped("limit", "max_cost", message)
    if bounds.cost and spent is not None and spent >= bounds.cost:
        message = f"Stopped after ${spent:.4f}, at the limit of ${bounds.cost:g} (--max-cost)."
        return stopped("limit", "max_cost", message)
    return None


def _take(reply: ModelReply, job: RunContext) -> None:
    message = reply.message
    # Providers refuse a history that holds an empty message.
    if message.calls or message.text.strip():
        job.conversation.add(message)
        job.emit(
            MessageFinished(text=message.text, reasoning=message.reasoning, final=not message.calls)
        )
    job.emit(UsageReported(usage=reply.usage or Usage(), cost=reply.cost))


def _tell(job: RunContext, code: str, to_model: str, to_user: str) -> None:
    job.conversation.add(UserMessage(to_model, author="soba"))
    job.emit(Notice(code=code, message=to_user, level="warning"))
