"""The life cycle of every run, whether it is local, hosted or the child of another."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from soba.core.accounting import UsageTotals
from soba.core.errors import ConfigError, ModelError, SessionError
from soba.core.events import Emit, RunStarted
from soba.core.messages import ToolMessage, UserMessage
from soba.core.protocols import ChildRunRequest, ChildRunResult, ModelRequest
from soba.core.results import Result, file_reader, set_file_reader
from soba.core.run_inputs import NO_INPUTS, RunInputs
from soba.engine.compaction.handoff import CONTINUE_TASK
from soba.engine.run import CANCELLED, ParentCall, Run, RunOutcome, stopped
from soba.engine.run_context import RunContext
from soba.engine.run_environment import RunCheck, RunEnvironment
from soba.engine.run_parts import RunParts
from soba.engine.run_result import build_result, changes_and_checks, runtime_receipt
from soba.engine.run_tracing import traced
from soba.engine.runtime import RuntimeStatus
from soba.engine.steering import SteeringQueue
from soba.engine.turn_counter import TurnCounter

if TYPE_CHECKING:
    from soba.engine.check_handoff import CheckHandoff
    from soba.engine.hook_stages import HookStages
    from soba.engine.output.validator import OutputValidator
    from soba.engine.verification import Verifier

MAX_FOCUS_CHARACTERS = 1000


class Runner:
    """Carries out the runs of one conversation, one at a time.

    It owns their limits, accounting, `recall`, typed output, check and result. Every run ends
    exactly once, with `run_finished`, even if its caller is cancelled.
    """

    def __init__(self, environment: RunEnvironment, caller: ParentCall | None = None) -> None:
        self.current: Run | None = None
        self.totals = UsageTotals()
        """The tokens and the cost of the runs that have ended."""
        self.steering = SteeringQueue()
        self._environment = environment
        self._caller = caller
        self._editing_children: list[Runner] = []
        self._parts = RunParts(environment, self.steering, self._run_child)
        self._closed = False

    async def run(
        self,
        task: UserMessage,
        listener: Emit | None = None,
        check: RunCheck | None = None,
        inputs: RunInputs = NO_INPUTS,
    ) -> Result:
        """Work on `task` until there is a result. Raises SessionError if a run is under way."""
        with traced(task.text, listener, is_child=bool(self._caller)) as listener:
            return await self._run_exclusive(
                listener, lambda run: self._run_task(run, task, check, inputs)
            )

    async def compact(self, listener: Emit | None = None, focus: str = "") -> Result:
        """Compact the conversation, as a run with no task and no first or last event.

        `focus` says what the summary must keep. Raises ConfigError if it is too long.
        """
        if len(focus := focus.strip()) > MAX_FOCUS_CHARACTERS:
            raise ConfigError(
                f"The focus has {len(focus)} characters, and the limit is {MAX_FOCUS_CHARACTERS}."
            )

        async def work(run: Run) -> Result:
            turns = TurnCounter(self._environment.conversation)
            context = self._parts.context(run, turns)
            compacting = self._environment.runtime.compact(context, run.mask(focus))
            return build_result(self._environment, run, await run.execute(compacting, minutes=0))

        return await self._run_exclusive(listener, work)

    def steer(self, text: str) -> bool:
        """Give `text` to the current run at its next turn, and say whether there is such a run.

        The calls that have not begun are skipped. If it returns True, the run later emits a notice
        with the text: `steered`, or `not_steered` if it had to end first. It is safe from any
        thread. Raises ConfigError if the text is blank.
        """
        if not isinstance(text, str) or not text.strip():
            raise ConfigError("The message is empty.")
        run = self.current
        if not (run and not run.stopping and self.steering.add(run.mask(text))):
            return False
        # The message may be meant to stop the edits, and the run's next turn is far off.
        for child in self._editing_children[:]:
            child.steer(text)
        return True

    def share(self, output: UserMessage) -> None:
        """Give the model a command's output with its next request, in this run or a later one."""
        self.steering.outputs.append(output)
        if not self.current:
            self._save_outputs()

    def _save_outputs(self) -> None:
        # Before the first prompt there is no log to save them in, so they wait for that.
        if (conversation := self._environment.conversation).messages:
            self.steering.deliver_outputs(conversation)

    def stop(self, outcome: RunOutcome = CANCELLED) -> None:
        """End the current run, if there is one, from any thread."""
        if run := self.current:
            run.stop(outcome)

    def runtime_status(self) -> RuntimeStatus:
        """How the next request would be made."""
        environment = self._environment
        conversation, specs = environment.conversation, [tool.spec for tool in self._parts.tools()]
        system = environment.system_prompt([spec.name for spec in specs])
        request = ModelRequest(system, conversation.messages, specs)
        return environment.runtime.status(conversation, request)

    def require_idle(self) -> None:
        """Raise SessionError unless a run could start now."""
        if self._closed:
            raise SessionError("The session is closed.")
        if self.current:
            raise SessionError("The session is busy: wait for its run to end, or cancel it.")

    async def aclose(self) -> None:
        """Cancel the current run, wait for its end, and refuse any more."""
        self._closed = True
        if run := self.current:
            run.stop()
            await run.finished.wait()

    async def _run_exclusive(
        self, listener: Emit | None, work: Callable[[Run], Awaitable[Result]]
    ) -> Result:
        while self.current and self.current.stopping:
            await self.current.finished.wait()
        self.require_idle()
        run = self.current = Run(listener, self._environment.secrets, self._caller)
        task = asyncio.current_task()
        cancels = task.cancelling() if task else 0
        try:
            result = await work(run)
            self.totals.add(result)
        finally:
            run.report_undelivered(self.steering.close())
            self._save_outputs()
            self.current = None
            run.finished.set()
        # The run absorbed the caller's cancellation in order to end properly. Now it is passed on.
        if task and task.cancelling() > cancels:
            raise asyncio.CancelledError
        if run.listener_error:
            raise run.listener_error
        return result

    async def _run_task(
        self, run: Run, task: UserMessage, check: RunCheck | None, inputs: RunInputs
    ) -> Result:
        run.inputs = inputs
        environment = self._environment
        runtime_id, model = environment.served_by
        run.recorder = environment.open_record(run, task)
        self.steering.open()
        run.emit(
            RunStarted(
                session_id=environment.session_id,
                runtime=runtime_id,
                model=model,
                workspace=environment.workspace,
            )
        )
        if not run.parent:
            environment.approvals.latest_run = run
        elif environment.shares_runtime:
            run.runtime_totals = run.parent.runtime_totals
        environment.run_started(run, task)
        handoff = None
        if check and environment.may_hand_off:
            from soba.engine.check_handoff import CheckHandoff

            handoff = CheckHandoff(environment, run, self._parts.recall)
        hooks = None if run.parent else self._parts.hook_stages(run, environment.conversation)
        validator = None
        if inputs.output:
            from soba.engine.output.validator import OutputValidator

            validator = OutputValidator(inputs.output, run)
        if not (hooks or inputs.files):
            self._add_task(run, task)
        # A child's changes are part of its parent's, so that one undo covers both.
        tracker = environment.tracker
        parent_counts_all = bool(run.parent and tracker and tracker.counts_all_changes)
        if tracker and not run.parent:
            tracker.begin(run.id, environment.session_id)

        verifier = self._parts.verifier(run, check) if check else None
        outcome = await run.execute(
            self._work(run, task, hooks, verifier, validator, handoff),
            environment.limits.minutes,
        )
        if handoff:
            handoff.close()
        undelivered = self.steering.close()
        run.keep_partial_reply(environment.conversation)
        run.report_undelivered(undelivered)

        if tracker and not run.parent:
            await run.wait_uncancellable(unreported := asyncio.create_task(tracker.end()))
            run.receipt.add_unreported(unreported.result())
        elif tracker and tracker.counts_all_changes:  # an agent need not have reported them all
            tracker.counts_all_changes = parent_counts_all
            await run.wait_uncancellable(unreported := asyncio.create_task(tracker.after_step()))
            run.record_effect(unreported.result())
        if run.parent and not environment.shares_runtime:
            run.parent.other_runtimes.append(runtime_receipt(environment, run, outcome))
        result = build_result(self._environment, run, outcome)
        if verifier:
            result = verifier.with_verdict(result)
        stored = result
        if validator:
            stored = validator.with_output(result, converted=False)
            result = validator.with_output(result, converted=True)
        await environment.run_ended(run, stored)
        set_file_reader(result, file_reader(stored))
        run.emit_result(result, stored)
        return result

    def _add_task(self, run: Run, task: UserMessage) -> None:
        # The notes go first, so that the task is the last thing said.
        self.steering.deliver_outputs(self._environment.conversation)
        self._environment.conversation.add_notes()
        if run.output_request:
            self._environment.conversation.add(run.output_request.instruction)
        self._environment.conversation.add(task)

    async def _work(
        self,
        run: Run,
        task: UserMessage,
        hooks: "HookStages | None",
        verifier: "Verifier | None",
        validator: "OutputValidator | None",
        handoff: "CheckHandoff | None",
    ) -> RunOutcome:
        if hooks:
            await hooks.submit_prompt(task.text)
            if not run.inputs.files:
                self._add_task(run, task)
        if validator:
            await validator.prepare()
        await self._environment.prepare()
        if run.inputs.files:
            self._add_task(run, await self._parts.deliver_files(run, task))
        turns = TurnCounter(self._environment.conversation)
        if run.parent and (limit := await self._context(run, turns).limit_before_restart()):
            return limit
        if handoff:
            handoff.keep_task()
        while True:
            outcome = await self._work_until_checked(run, turns, hooks, verifier, validator)
            if not (handoff and verifier):
                return outcome
            turns = TurnCounter(self._environment.conversation)  # each runtime has the whole limit
            if not await handoff.move_on(outcome, self._context(run, turns), verifier):
                return outcome

    async def _work_until_checked(
        self,
        run: Run,
        turns: TurnCounter,
        hooks: "HookStages | None",
        verifier: "Verifier | None",
        validator: "OutputValidator | None",
    ) -> RunOutcome:
        """Start the runtime again until the validator, the hooks and the check take its answer."""
        while True:
            outcome = await self._run_with_failover(run, turns, verifier, validator)
            if outcome.status != "completed":
                return outcome
            if not (hooks or verifier or validator) and self.steering.close_if_empty():
                return outcome
            turns.runtime_ended(answered=True)
            context = self._context(run, turns)
            # The output comes first, as a check may take minutes and a hook may act on the answer.
            ending = await validator.after_answer(context) if validator else outcome
            if ending and ending.status == "completed":
                ending = await self._after_answer(run, context, hooks, verifier)
            if ending and not (ending.status == "completed" and await self._is_steered_on(context)):
                return ending
            if verifier:
                verifier.model_continues()

    def _context(self, run: Run, turns: TurnCounter) -> RunContext:
        context = self._parts.context(run, turns)
        return replace(context, output=run.output_request, files_note=run.files_note)

    async def _is_steered_on(self, context: RunContext) -> bool:
        """Take any message that has come since the answer, and say if the model is to continue."""
        while not (self.steering.close_if_empty() or await context.limit_before_restart()):
            if await context.take_steering(turn_follows=False):
                return True
        return False

    async def _after_answer(
        self, run: Run, context: RunContext, hooks: "HookStages | None", verifier: "Verifier | None"
    ) -> RunOutcome | None:
        """The run's outcome, or None if a Stop hook or the check has the model continue."""
        outcome = run.stopped_by_hook
        if hooks and not outcome:
            # The hooks come first, as the check must see what they change.
            outcome = await hooks.after_answer(run.text, self._changed(run))
            if not outcome:
                return await context.limit_before_restart()
        if not verifier or (outcome and outcome.status != "completed"):
            return outcome or RunOutcome("completed")
        return await verifier.after_answer(context, bool(self._changed(run)))

    async def _run_with_failover(
        self,
        run: Run,
        turns: TurnCounter,
        verifier: "Verifier | None",
        validator: "OutputValidator | None",
    ) -> RunOutcome:
        environment = self._environment
        while True:
            try:
                return await environment.runtime.run(self._context(run, turns))
            except ModelError as error:
                if validator and validator.drop_native_schema(error):
                    turns.runtime_ended(answered=False)
                    continue
                failure = stopped("failed", error.code, str(error))
                receipt = runtime_receipt(environment, run, failure)
                if not await environment.fail_over(run, error):
                    raise
            turns.runtime_ended(answered=False)
            # A run that has done something is never started again, only continued.
            if run.has_acted:
                report = verifier.failure_report if verifier else ""
                environment.conversation.add(run.handoff_note(CONTINUE_TASK, report))
            run.change_runtime(receipt)

    async def _run_child(self, parent: Run, call_id: str, task: ChildRunRequest) -> ChildRunResult:
        async with self._environment.open_child(task.agent) as environment:
            runner = Runner(environment, ParentCall(parent, call_id, task.agent))
            if environment.tracker:
                self._editing_children.append(runner)
            try:
                return await runner._run_as_child(UserMessage(parent.mask(task.prompt)))
            finally:
                if environment.tracker:
                    self._editing_children.remove(runner)

    async def _run_as_child(self, task: UserMessage) -> ChildRunResult:
        result = await self.run(task)
        conversation = self._environment.conversation
        history = [*(message for _, message in conversation.log.archive()), *conversation.messages]
        effects = (message.effect for message in history if isinstance(message, ToolMessage))
        said = (effect.user_message for effect in effects if effect and effect.user_message)
        return ChildRunResult(result, tuple(dict.fromkeys(said)))

    def _changed(self, run: Run) -> tuple[str, ...]:
        return changes_and_checks(self._environment, run)[0]
