"""One run on the hub's own providers: Soba's loop with the app's tools, and no files or shell."""

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Collection, Sequence

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from soba.config.credentials import known_secrets
from soba.config.endpoint import find_endpoint
from soba.core.app_messages import opening_messages
from soba.core.app_options import lowered_turn_limit
from soba.core.events import (
    Emit,
    Event,
    MessageFinished,
    Notice,
    RetryNotice,
    RunFinished,
    RunStarted,
)
from soba.core.hub_protocol import CancelRun, EventBatch, StartRun, ToolOrApprovalReply
from soba.core.input_files import InputFilesError
from soba.core.messages import UserMessage
from soba.core.protocols import ToolProtocol
from soba.core.results import Result
from soba.engine.conversation import Conversation
from soba.engine.in_memory_log import InMemoryConversationLog
from soba.engine.remote.event_buffer import EventBuffer
from soba.engine.remote.event_guard import EventSizeGuard
from soba.engine.remote.input_downloads import download_inputs
from soba.engine.remote.tools import PendingAppReplies, RemoteTool
from soba.engine.run import CANCELLED, Run, RunOutcome, stopped
from soba.engine.run_context import RunLimits
from soba.engine.run_environment import RunEnvironment
from soba.engine.runner import Runner
from soba.hub import run_inputs, runs, session_handoff, tables
from soba.hub.ending_classification import cause_of_result
from soba.hub.errors import ApiError
from soba.hub.event_recorder import EventRecorder
from soba.hub.hosted_budget import HostedBudget
from soba.hub.hosted_prompt import HostedPrompt
from soba.hub.provider_records import RETRIED
from soba.hub.session_opening import load_first_run
from soba.hub.state import Hub
from soba.hub.tables import sessions
from soba.runtimes.model_runtime import ModelRuntime
from soba.system.process import finishes_within

ABANDONED = stopped("failed", "hub_lost", "The hub that ran it stopped.")
_LAST_STORE_SECONDS = 5


class HostedRun:
    """One attempt at a hosted run. It stores the run's events as a worker's would be stored."""

    def __init__(self, hub: Hub, start: StartRun) -> None:
        self.start = start
        self._hub = hub
        self._replies, self._events = PendingAppReplies(), EventBuffer()
        self._guard = EventSizeGuard(self._events.add, self.stop)
        self._recorder = EventRecorder(hub)
        self._storing = asyncio.Lock()
        self._over = False
        """The database wants no more of this attempt's events."""
        self._runner: Runner | None = None
        self._budget: HostedBudget | None = None
        self._stop_outcome: RunOutcome | None = None

    def handle_message(self, message: CancelRun | ToolOrApprovalReply) -> None:
        """Act on a cancel or on an app tool's result, if it is for this run."""
        if message.run != self.start.run:
            return
        if isinstance(message, CancelRun):
            self.stop(CANCELLED)
        else:
            self._replies.deliver(message)

    def stop(self, outcome: RunOutcome) -> None:
        """End the run early, even if its history is still being loaded."""
        self._stop_outcome = self._stop_outcome or outcome
        if self._runner:
            self._runner.stop(outcome)

    async def execute(self) -> None:
        """Load the session, run the prompt, and return once every event is stored."""
        hub, start = self._hub, self.start
        app_id, log, moved, erasures = await hub.db.run_with_retry(_load_session, start)
        if moved:
            self._events.add(moved)
        self._budget = HostedBudget(hub.budgets, app_id, start.request.user, start.choice.model)
        environment = HostedRunEnvironment(
            hub, start, self._budget, log, self._replies, self._store_events, erasures
        )
        self._runner = Runner(environment)
        storing = asyncio.create_task(self._keep_storing_events())
        try:
            read = functools.partial(run_inputs.read_input, hub.db, start.run)
            async with download_inputs(start.request, read) as (images, files):
                task = UserMessage(start.request.prompt, images=images)
                await self._runner.run(task, self._on_event, None, start.request.inputs(files))
            await storing
        except asyncio.CancelledError:
            # The run has ended all the same, and its last events tell the app so.
            await finishes_within(self._store_events, _LAST_STORE_SECONDS)
            raise
        except (ApiError, InputFilesError):
            # Erasing a run ends it, and takes away the files that it may still be reading.
            if not (await hub.db.run_with_retry(runs.find, start.run)).erased:
                raise
        finally:
            storing.cancel()

    def _on_event(self, event: Event) -> None:
        if isinstance(event, RunStarted):  # the hub stored its own when it accepted the run
            if self._stop_outcome:
                self.stop(self._stop_outcome)
            return
        self._note_provider(event)
        self._guard.add(self._hub.address_mask.mask_event(event))

    def _note_provider(self, event: Event) -> None:
        """Record what an event shows of the provider, even if the run then moves elsewhere."""
        health, provider = self._hub.health, self.start.choice.runtime
        if isinstance(event, MessageFinished):
            health.note_request(provider, "completed")
        elif isinstance(event, RetryNotice):
            health.note_request(provider, RETRIED)
        elif isinstance(event, RunFinished):
            health.note_request(provider, cause_of_result(event.result))

    async def _keep_storing_events(self) -> None:
        while not self._over:
            await self._events.has_events.wait()
            self._events.has_events.clear()
            await self._store_events()
        self.stop(CANCELLED)

    async def _store_events(self) -> None:
        start, events = self.start, self._events
        async with self._storing:
            while events.unacknowledged and not self._over:
                batch = EventBatch(start.run, start.attempt, events.acknowledged, events.batch())
                if self._budget:  # an app that sees a cost finds it in the totals too
                    await self._budget.wait_for_settlements()
                ack = await self._recorder.record(batch)
                events.acknowledge(ack.received)
                self._over = ack.over


class HostedRunEnvironment(RunEnvironment):
    """The `RunEnvironment` of a hosted run. Its history and its budget are in the database."""

    _notify: Emit

    def __init__(
        self,
        hub: Hub,
        start: StartRun,
        budget: HostedBudget,
        log: InMemoryConversationLog,
        replies: PendingAppReplies,
        store_events: Callable[[], Awaitable[None]],
        erasures: int,
    ) -> None:
        # There is always a limit on cost, as that also ends a run whose provider reports no usage.
        limits = RunLimits.from_settings(hub.config.settings)
        turns = lowered_turn_limit(limits.turns, start.request.max_turns)
        limits = replace(limits, turns=turns, cost=start.request.max_cost or math.inf)
        super().__init__(log.open_conversation(), known_secrets(hub.config), limits)
        self.budget = budget
        self._hub = hub
        self._start = start
        self._log, self._erasures = log, erasures
        self._prompt = HostedPrompt(start.request, log)
        self._tools = [RemoteTool(tool, replies) for tool in start.request.tools]
        self._store_events = store_events
        self._runtime: ModelRuntime | None = None

    @property
    def runtime(self) -> ModelRuntime:
        """The provider that the match chose, which `prepare` opens."""
        assert self._runtime
        return self._runtime

    @property
    def served_by(self) -> tuple[str, str]:
        """The runtime and the model that the match chose."""
        return self._start.choice.runtime, self._start.choice.model or ""

    def system_prompt(self, tools: Collection[str]) -> str:
        """The app's prompt, or that of an assistant inside an app."""
        return self._prompt.text()

    async def update_prompt(self, conversation: Conversation, tools: Collection[str]) -> None:
        """Apply a change in the app's prompt since the session's last run."""
        self._prompt.update(conversation)

    def tools(self) -> Sequence[ToolProtocol]:
        """The app's tools."""
        return self._tools

    def run_started(self, run: Run, task: UserMessage) -> None:
        """Have the provider's notices go to this run."""
        self._notify = run.emit

    async def prepare(self) -> None:
        """Open the provider."""
        config, choice = self._hub.config, self._start.choice
        endpoint = find_endpoint(config, choice.runtime, in_use=True)
        self._runtime = await ModelRuntime.open(config, endpoint, self._notify, model=choice.model)

    async def check_budget(self) -> RunOutcome | None:
        """Store the run's events so far, and check that it has not ended without this replica."""
        await asyncio.shield(self._store_events())
        return None if await self._hub.db.run_with_retry(_lock_attempt, self._start) else ABANDONED

    async def run_ended(self, run: Run, result: Result) -> None:
        """Close the provider, and save the history unless the run did nothing."""
        if self._runtime:
            await self._runtime.aclose()
        if run.has_acted:
            await self._hub.db.run_with_retry(_save_session, self._start, self._log, self._erasures)


def _load_session(
    db: sa.Connection, start: StartRun
) -> tuple[str, InMemoryConversationLog, Notice | None, int]:
    """The id of a run's app, its session's history, any notice of a move, and its `erasures`."""
    run = runs.find(db, start.run)
    query = sa.select(sessions.c.history, sessions.c.erasures).filter_by(id=run.session_id)
    stored, erasures = db.execute(query).first() or (None, 0)
    log = msgspec.json.decode(stored or b"{}", type=InMemoryConversationLog)
    if not stored:
        request = start.request
        first = load_first_run(db, run.session_id) if request.session else request
        log.messages = opening_messages(first.messages or ())
        log.system, log.instructions = request.system, request.instructions
    return (
        run.app_id,
        log,
        session_handoff.catch_up_hosted(db, run, log, is_new=not stored),
        erasures,
    )


def _lock_attempt(db: sa.Connection, start: StartRun) -> bool:
    """Lock the run's row, or return False if the attempt is stale."""
    query = sa.select(tables.runs.c.id).filter_by(
        id=start.run, attempt=start.attempt, finished=None
    )
    return db.scalar(query.with_for_update()) is not None


def _save_session(
    db: sa.Connection, start: StartRun, log: InMemoryConversationLog, erasures: int
) -> None:
    if _lock_attempt(db, start):
        # If a run of the session was erased meanwhile, `log` may still quote it.
        change = sessions.update().filter_by(id=start.session, erasures=erasures)
        db.execute(change.values(history=msgspec.json.encode(log)))
