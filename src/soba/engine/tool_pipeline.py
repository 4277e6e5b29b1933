"""The path of every tool call, under every runtime.

The stages are: before-hooks, policy, snapshot, execution, after-hooks, masking of secrets, log.
Soba's loop has the pipeline execute its calls. An agent runtime executes its own tools, and passes
each call through the stages on either side. Up to its execution, a message from the user skips it.
"""

import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from soba.core.actions import Action, NetworkAction, ShellCommandAction
from soba.core.errors import ActionDenied, ToolError, ToolRefused
from soba.core.events import ToolFinished, ToolStarted
from soba.core.messages import AssistantMessage, ToolCall, ToolEffect, ToolMessage
from soba.core.protocols import (
    ChildRunRequest,
    ChildRunResult,
    NormalizesArguments,
    ToolContext,
    ToolProtocol,
    ToolResult,
    Toolset,
)
from soba.core.result_extent import SavedOutput
from soba.core.text import head_and_tail
from soba.core.tool_arguments import fit_to_schema, list_fields
from soba.engine.after_call import AfterCallStages, AfterHook
from soba.engine.approvals import Approvals
from soba.engine.call_authorizer import CallAuthorizer
from soba.engine.call_skipping import CallSkipper
from soba.engine.call_state import CallState
from soba.engine.conversation import COMMAND_INTERRUPTED, INTERRUPTED, NOT_STARTED, Conversation
from soba.engine.run import Run, RunOutcome
from soba.engine.steering import SteeringQueue
from soba.engine.uncut_result import uncut_text
from soba.policy.verdicts import Allow

if TYPE_CHECKING:
    from soba.engine.hook_stages import HookStages
    from soba.engine.user_hooks import HookAnswer
    from soba.policy.permissions import Permissions
    from soba.snapshots.tracker import ChangeTracker

BeforeHook = Callable[[str, dict[str, Any]], Awaitable[None]]
"""Gets a tool's name and arguments. Raising anything blocks the call."""

_NOT_IN_READ_ONLY = ("write", "edit", "apply_patch", "web_fetch")


class ToolHooks(Struct, frozen=True):
    """Functions that run, in order, before and after every tool call."""

    before: Sequence[BeforeHook] = ()
    after: Sequence[AfterHook] = ()


def normalize_arguments(tool: ToolProtocol, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments as its tool takes them. Do this before any stage sees the call."""
    if isinstance(tool, NormalizesArguments):
        return tool.normalize_arguments(arguments)
    return fit_to_schema(arguments, tool.spec.parameters)


async def call_tool(
    tool: ToolProtocol,
    arguments: dict[str, Any],
    context: ToolContext,
    on_error: Callable[[ToolError], None] | None = None,
) -> ToolResult:
    """Run a tool once. However it fails, the failure becomes a result for the model."""
    try:
        return await tool.run(arguments, context)
    except ToolError as error:
        if on_error:
            on_error(error)
        return ToolResult(str(error), True)
    except msgspec.ValidationError as error:
        fields = list_fields(tool.spec.parameters)
        valid = f" The fields are: {fields}" if fields else ""
        return ToolResult(f"Invalid arguments for {tool.spec.name}: {error}.{valid}", True)
    except Exception as error:
        logging.getLogger("soba").debug("The tool %s crashed", tool.spec.name, exc_info=True)
        return ToolResult(f"The tool failed: {error!r}.", True)


class ToolPipeline:
    """Takes the tool calls of one run through each stage.

    Every call is announced once, and finished once. In between comes either `execute`, or for a
    tool that an agent runs itself `run_before_hooks`, `authorize` and `collect_result`.
    """

    def __init__(
        self,
        run: Run,
        conversation: Conversation,
        *,
        steering: SteeringQueue,
        approvals: Approvals,
        permissions: "Permissions | None",
        tracker: "ChangeTracker | None",
        hooks: ToolHooks,
        run_child: Callable[[str, ChildRunRequest], Awaitable[ChildRunResult]],
        tools: Toolset = tuple,
        user_hooks: "HookStages | None" = None,
        before_step: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """A run with no workspace has no `permissions` and no `tracker`. `tools` are the run's.

        `run_child` takes the id of the call that starts the child. `before_step` is awaited before
        each call, and again after its approval and its snapshot.
        """
        self.user_hooks = user_hooks
        self._authorizer = CallAuthorizer(run, approvals, permissions, tracker, tools, before_step)
        self._after = AfterCallStages(run.emit, hooks.after, user_hooks, tracker)
        self._run = run
        self._conversation = conversation
        self._permissions = permissions
        self._tracker = tracker
        self._hooks = hooks
        self._run_child = run_child
        self._steering = steering
        self._skipper = CallSkipper(steering)
        self._calls: dict[str, CallState] = {}

    @property
    def stopped_by_hook(self) -> RunOutcome | None:
        """The outcome that a hook wants the run to end with, if one does."""
        return self._run.stopped_by_hook

    def open_calls(self) -> list[str]:
        """The ids of the calls that have been announced and not finished."""
        return [call_id for call_id, state in self._calls.items() if state.call]

    def may_have_acted(self, call_id: str) -> bool:
        """Whether an unfinished call has begun to execute, and is not waiting for approval."""
        return call_id in self._calls and self._calls[call_id].may_have_acted

    def user_message(self, call_id: str) -> str:
        """What the user has written in refusing an unfinished call, if anything."""
        return self._calls[call_id].user_message if call_id in self._calls else ""

    def announce(self, call: ToolCall, arguments: dict[str, Any]) -> None:
        """Emit `tool_started`. `arguments` are those of `call`, decoded and normalized."""
        state = self._state(call.id)
        state.arguments = arguments
        if self._run.secrets.found_in(call.arguments):
            call = replace(call, arguments=self._run.mask(call.arguments))
            try:
                masked = self._run.mask(msgspec.json.encode(arguments).decode())
                arguments = msgspec.json.decode(masked, type=dict[str, Any])
            except (msgspec.DecodeError, RecursionError):
                arguments = {}
        state.call = call
        self._run.emit(ToolStarted(call_id=call.id, name=call.name, arguments=arguments))

    async def run_before_hooks(
        self, call_id: str, name: str, arguments: dict[str, Any], tool: ToolProtocol | None = None
    ) -> dict[str, Any]:
        """Run the before-hooks, and return the arguments to use. Raises ToolError to block a call.

        An agent's own call has no `tool`. It may be shown again, and passes the hooks only once.
        """
        state = self._state(call_id)
        if state.passed_before_hooks is not None and not tool:
            return state.passed_before_hooks
        self._skipper.check(call_id, state)
        state.blocked = True
        await self._measure_if_idle(call_id)
        if self.user_hooks:
            from soba.engine.user_hooks import HookedCall

            call = HookedCall(call_id, name, arguments, tool)
            state.hook_answer = await self.user_hooks.before_call(call)
            if (updated := state.hook_answer.arguments) is not None:
                arguments = normalize_arguments(tool, updated) if tool else updated
            state.hooked = replace(call, arguments=arguments)
        for hook in self._hooks.before:
            try:
                await hook(name, arguments)
            except ToolRefused:
                raise
            except ToolError as error:
                raise ToolRefused(str(error)) from error
            except Exception as error:
                raise ActionDenied(f"A hook failed: {error!r}.") from error
        self._skipper.check(call_id, state)
        if (answer := state.hook_answer) and answer.question and not answer.waits_for_policy:
            from soba.policy.hook_verdicts import hook_question

            await self._authorizer.ask(call_id, state, hook_question(answer.question, None, None))
            answer.question, answer.allows, state.approved_for_hook = None, True, True
            self._skipper.check(call_id, state)
        await self._authorizer.wait_for_step(state)
        state.passed_before_hooks, state.blocked = arguments, False
        return arguments

    def rewritten_arguments(self, call_id: str) -> dict[str, Any] | None:
        """The arguments that a hook has given an unfinished call, if one has."""
        state = self._calls.get(call_id)
        return state.hook_answer.arguments if state and state.hook_answer else None

    async def authorize(self, call_id: str, action: Action) -> None:
        """Apply the policy, ask if it says so, and take a snapshot. Raises ToolError."""
        if isinstance(action, NetworkAction):  # whose call is under way, or even finished
            await self._authorizer.authorize(call_id, self._calls.get(call_id, CallState()), action)
            return
        state = self._state(call_id)
        starts = self._starts_command_unasked(state, action)
        self._skipper.check(call_id, state, is_starting_command=starts)
        await self._authorizer.authorize(call_id, state, action)
        # The question and the snapshot can both take long.
        self._skipper.check(call_id, state, is_starting_command=starts)

    def note_error(self, call_id: str, error: Exception) -> None:
        """Note the error that has stopped an unfinished call, which tells whether it was denied."""
        if isinstance(error, ToolRefused) and (state := self._calls.get(call_id)):
            state.denied = True

    def note_missing_tool(self, call_id: str, name: str) -> None:
        """Note a call of a tool that the run lacks. It is denied if the mode withholds that."""
        if name in _NOT_IN_READ_ONLY and self._permissions:
            self._state(call_id).denied = not self._permissions.chosen_level.can_write

    async def execute(
        self, call_id: str, tool: ToolProtocol, arguments: dict[str, Any], max_bytes: int
    ) -> ToolResult:
        """Take a call of one of Soba's tools, or the app's, from the before-hooks to its result."""
        state, name = self._state(call_id), tool.spec.name
        try:
            arguments = await self.run_before_hooks(call_id, name, arguments, tool)
        except ToolError as error:
            self.note_error(call_id, error)
            state.executed = ToolResult(str(error), is_error=True)
            return state.executed
        authorize = functools.partial(self.authorize, call_id)
        keep_output = functools.partial(self.keep_output, call_id)
        context = ToolContext(
            call_id,
            max_bytes,
            self._run.emit,
            authorize,
            functools.partial(self._run_child, call_id),
            keep_output,
            self._steering.is_unread,
        )
        state.may_have_acted = True
        note_error = functools.partial(self.note_error, call_id)
        result = await call_tool(tool, arguments, context, note_error)
        state.executed = await self._after.follow_own_call(state, name, arguments, result)
        await self._measure_if_idle(call_id)
        return state.executed

    async def run_user_hooks(
        self, call_id: str, result: ToolResult, response: Any = None
    ) -> "HookAnswer | None":
        """Show a call that has succeeded to the user's PostToolUse hooks, unless they have seen it.

        Claude Code holds a call for this, and gives its own `response`.
        """
        return await self._after.run_user_hooks(self._state(call_id), result, response)

    async def collect_result(
        self, call_id: str, result: ToolResult, *, may_change: bool
    ) -> ToolResult:
        """Take the result that an agent reports through the after-hooks, and find its changes."""
        return await self._after.follow_agent_call(
            self._state(call_id), result, may_change=may_change
        )

    def keep_output(self, call_id: str, text: str, saved: SavedOutput | None = None) -> None:
        """Note all that a running command has printed so far, for `interrupted_result`."""
        state = self._state(call_id)
        state.output, state.saved_output = text, saved

    def interrupted_result(self, call_id: str) -> ToolResult:
        """The result for a call that the end of the run cut short, with what is known of it."""
        state = self._state(call_id)
        if self._tracker:
            self._tracker.note_unmeasured_call()
        if result := state.executed or state.unmeasured:
            if not result.effect or result.effect.command is None:
                return result
            return replace(result, effect=replace(result.effect, interrupted=True))
        # Codex can ask to leave its sandbox with a command that has already run inside it.
        if state.blocked and not (state.may_have_acted or state.changes_files):
            return ToolResult(NOT_STARTED, is_error=True)
        if state.command is None:
            return ToolResult(INTERRUPTED, is_error=True)
        # An after-hook may be there to withhold output, and there is no time left to run it.
        output = "" if self._hooks.after else state.output.rstrip()
        text = f"{output}\n{COMMAND_INTERRUPTED}" if output else COMMAND_INTERRUPTED
        effect = ToolEffect(command=state.command, interrupted=True)
        saved = state.saved_output if output else None
        saved = saved and replace(saved, notes=f"\n{COMMAND_INTERRUPTED}")
        return ToolResult(text, True, effect, saved_output=saved)

    async def track_all_changes(self) -> None:
        """Count all that changes from now on as the run's. An agent need not announce its edits."""
        if self._tracker and self._permissions and self._permissions.level.can_write:
            self._tracker.counts_all_changes = True
            await self._tracker.before_step()

    def mask_result(self, result: ToolResult, max_bytes: int) -> ToolResult:
        """A result as it may leave the pipeline: with secrets masked, and cut to `max_bytes`."""
        exit_code = result.effect.exit_code if result.effect else None
        return replace(
            result,
            text=head_and_tail(self._run.secrets.scrub(result.text), max_bytes),
            is_error=result.is_error or bool(exit_code),
            diff=result.diff and self._run.mask(result.diff),
        )

    def finish(
        self,
        call_id: str,
        result: ToolResult,
        max_bytes: int,
        *,
        log_call: bool = False,
        called_as: str = "",
    ) -> ToolMessage:
        """Mask and log an announced call's result, and emit `tool_finished`.

        Pass `log_call` if the conversation does not hold the call itself yet, and `called_as`
        if it holds the call under another tool's name.
        """
        result = self._skipper.final_result(call_id, result)
        state = self._calls.pop(call_id)
        assert state.call
        uncut, result = result, self.mask_result(result, max_bytes)
        name, text, effect = state.call.name, result.text or "(no output)", result.effect
        if state.user_message:
            effect = replace(
                effect or ToolEffect(), user_message=self._run.mask(state.user_message)
            )
        message = ToolMessage(
            call_id, called_as or name, text, result.is_error, effect, result.images
        )
        if log_call:
            self._conversation.add(AssistantMessage(calls=(state.call,)))
        self._conversation.add(message)
        if effect:
            self._run.record_effect(effect)
        skipped = bool(effect and effect.skipped)
        event = ToolFinished(
            call_id=call_id,
            name=name,
            text=text,
            is_error=result.is_error,
            diff=result.diff,
            exit_code=effect.exit_code if effect else None,
            interrupted=bool(effect and effect.was_cut_short),
            skipped=skipped,
            denied=state.denied and not skipped,
            extent=result.extent,
            changed=effect.changed if effect else (),
        )
        if uncut.saved_output or uncut.text != result.text:
            event.set_uncut_source(functools.partial(uncut_text, uncut, self._run.secrets))
        self._run.emit(event)
        return message

    async def _measure_if_idle(self, call_id: str) -> None:
        """Find others' changes, at a moment when this call has none that are unmeasured."""
        if self._tracker and not self._run.parent:
            await self._tracker.measure_if_idle(lambda: self._calls.keys() <= {call_id})

    def _state(self, call_id: str) -> CallState:
        """Find or create a call's state. An agent can ask about a call before it announces it."""
        return self._calls.setdefault(call_id, CallState())

    def _starts_command_unasked(self, state: CallState, action: Action) -> bool:
        if not (isinstance(action, ShellCommandAction) and (permissions := self._permissions)):
            return False
        verdict = state.with_hook_answer(permissions.decide(action), action, permissions)
        return isinstance(verdict, Allow)
