"""Soba's own agent loop: ask the model, run its tool calls, and repeat until it answers."""

import itertools

from soba.core.budget import BudgetSpent
from soba.core.events import MessageFinished, Notice
from soba.core.messages import UserMessage
from soba.core.protocols import Model, ModelReply
from soba.engine import stall_detection
from soba.engine.run import RunOutcome, stopped
from soba.engine.run_context import RunContext
from soba.engine.tool_executor import ToolExecutor

_EMPTY_REPLY = "Your reply was empty. Go on with the task, or give your answer."


async def run_loop(model: Model, context: RunContext) -> RunOutcome:
    """Take turns until the model answers or a limit is reached. Raises ModelError, BudgetSpent."""
    stalls = stall_detection.StallDetector(context.limits.stalled_turns)
    last_was_empty = False
    for turns in itertools.count():
        if outcome := context.limit_reached(turns) or await context.check_budget():
            return outcome
        await context.update_environment()
        if await context.take_steering():  # the user may well ask for the same calls again
            stalls = stall_detection.StallDetector(context.limits.stalled_turns)
        reply = await model.complete(context.request(), context.emit)
        _record_reply(reply, context)
        message = reply.message
        if reply.truncated and reply.budget_limit:
            if message.calls:
                ToolExecutor(context, message.calls, model.context_window).refuse()
            raise BudgetSpent.reply_cut_off(reply.budget_limit)
        if message.calls:
            executor = ToolExecutor(context, message.calls, model.context_window - model.max_output)
            results = executor.refuse() if reply.truncated else await executor.run()
            # A turn that the user has cut short says nothing about the model's progress.
            is_steered = context.steering.is_unread()
            verdict = "continue" if is_steered else stalls.observe_turn(message.calls, results)
            if verdict == "stop":
                return stopped("stalled", "stalled", "The model kept repeating the same calls.")
            if verdict == "warn":
                to_user = "The model is repeating itself, and was told."
                _warn(context, "stall", stall_detection.WARNING, to_user)
        elif reply.truncated:
            return stopped(
                "limit",
                "output_limit",
                f"The reply was cut off at {model.max_output} tokens. Raise --max-output-tokens, "
                "or --max-completion-tokens if that is set.",
            )
        elif message.text.strip():
            if not context.steering.messages or context.limit_reached(turns + 1):
                break
            continue
        elif last_was_empty:
            return stopped("failed", "empty_reply", "The model gave an empty reply, twice.")
        else:
            to_user = "The model's reply was empty, so it is asked again."
            _warn(context, "empty_reply", _EMPTY_REPLY, to_user)
        last_was_empty = not message.calls
    return RunOutcome("completed")


def _record_reply(reply: ModelReply, context: RunContext) -> None:
    message = reply.message
    # Providers refuse a history that holds an empty message.
    if message.calls or message.text.strip():
        context.conversation.add(message)
        context.emit(
            MessageFinished(text=message.text, reasoning=message.reasoning, final=not message.calls)
        )
    context.totals.lacks_usage |= bool(reply.estimated_usage)
    context.emit(reply.usage_event())


def _warn(context: RunContext, code: str, to_model: str, to_user: str) -> None:
    context.conversation.add(UserMessage(to_model, author="soba"))
    context.emit(Notice(code=code, message=to_user, level="warning"))
