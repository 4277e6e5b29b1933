"""Which runtime serves a session: the first, the ones that the user moves to, and fallbacks."""

from collections.abc import Callable
from typing import get_args

from msgspec.structs import replace

from soba.config.loader import Config
from soba.config.providers import AGENTS
from soba.core.errors import ConfigError, NoRuntime
from soba.core.events import Emit, Routed
from soba.core.models import CostClass, Reasoning
from soba.core.offers import MachineOffers, MatchResult, RuntimeChoice, RuntimeRequirements
from soba.routing.match import failover_notice, match
from soba.runtimes.base import Runtime
from soba.runtimes.factory import open_runtime
from soba.session.resuming import own_runtime, unasked_move
from soba.store.log_entries import ServedBy

SPENT = ("plan_limit", "quota", "rate_limit")
"""The failures that another runtime does not share."""


class RuntimeSelector:
    runtime: Runtime

    def __init__(
        self,
        config: Config,
        wish: RuntimeRequirements | None,
        fallback: RuntimeRequirements,
        offers: Callable[[], MachineOffers] | None,
        stream: bool,
        notify: Emit,
    ) -> None:
        self.requirements = wish
        self._fallback = fallback
        self._offers = offers
        self.reasoning: Reasoning | None = None
        """The user's choice inside the session, which goes along to each new runtime."""
        self.switched = False
        """The runtime was chosen inside the session, over that of the settings."""
        self._config = config
        self._stream = stream
        self._notify = notify
        self._failed: set[str] = set()

    async def start(
        self,
        last: ServedBy | None,
        like: "RuntimeSelector | None",
        may_move: bool,
        choice: RuntimeChoice | None,
    ) -> None:
        """`last` is given for a session that goes on."""
        if like and (like.switched or not last):
            self.runtime = await self._open((like.runtime.id, like.runtime.model))
        elif choice:
            self.runtime = await self._open((choice.runtime, choice.model))
        elif self.requirements:
            best = await self._best(self.requirements, last, may_move)
            self.runtime = await self._open((best.runtime, best.model))
        elif last:
            self.runtime = await self._resume(last)
        else:
            self.runtime = await self._open(None)
        if like:
            self.reasoning, self.switched = like.reasoning, like.switched
            self._carry_over(like.runtime)

    def request_reasoning(self, requested: Reasoning) -> None:
        self.reasoning = requested
        self.runtime.request_reasoning(requested)

    async def switch(self, runtime: str, model: str | None) -> None:
        """If the new one cannot be opened, nothing changes."""
        earlier = self.runtime
        if model is None and runtime not in AGENTS:  # what was configured is for another runtime
            route = await self._route(
                RuntimeRequirements(accept=get_args(CostClass), runtimes=(runtime,))
            )
            if not route.choices:
                raise NoRuntime(route.passed_over)
            model = route.choices[0].model
        self.runtime = await self._open((runtime, model))
        self.switched = True
        self._carry_over(earlier)
        await earlier.aclose()

    async def alternatives(self, wish: RuntimeRequirements | None = None) -> list[RuntimeChoice]:
        """What could take over from the current runtime, which has failed. The best first."""
        self._failed.add(self.runtime.id)
        route = await self._route(wish or self.requirements or self._fallback)
        return [choice for choice in route.choices if choice.runtime not in self._failed]

    async def suggestion(self) -> RuntimeChoice | None:
        """The best alternative of any cost class, for a person who is then asked."""
        choices = await self.alternatives(
            RuntimeRequirements(accept=("subscription", "local", "own-key"), needs=("files",))
        )
        return next(iter(choices), None)

    async def move_on(self, why: str) -> bool:
        """Switch to the best alternative that opens, and say whether there was one."""
        failed = self.runtime.id
        for choice in await self.alternatives():
            try:
                await self.switch(choice.runtime, choice.model)
            except ConfigError:
                continue
            self._notify(failover_notice(choice, failed, why))
            self._notify(self.routed())
            return True
        return False

    def new_run(self) -> None:
        self._failed.clear()

    def routed(self) -> Routed:
        runtime = self.runtime
        return Routed(runtime=runtime.id, model=runtime.model, cost_class=runtime.cost_class)

    async def aclose(self) -> None:
        await self.runtime.aclose()

    async def _open(self, chosen: tuple[str, str | None] | None) -> Runtime:
        return await open_runtime(self._config, self._notify, self._stream, chosen)

    async def _resume(self, last: ServedBy) -> Runtime:
        runtime = await self._open(own_runtime(self._config, last))
        if refusal := unasked_move(self._config, last, runtime):
            await runtime.aclose()
            raise ConfigError(refusal)
        return runtime

    async def _best(
        self, wish: RuntimeRequirements, last: ServedBy | None, may_move: bool
    ) -> RuntimeChoice:
        route = await self._route(wish)
        staying = [one for one in route.choices if last and one.runtime == last.runtime]
        if last and not (staying or may_move):
            allowed = {last.runtime} & set(wish.runtimes or [last.runtime])
            route = await self._route(replace(wish, runtimes=tuple(allowed)))
            raise NoRuntime(
                route.passed_over,
                f"The session is on {last.runtime}, and stays there without `handoff`.",
            )
        if not route.choices:
            raise NoRuntime(route.passed_over)
        return (staying or route.choices)[0]

    async def _route(self, wish: RuntimeRequirements) -> MatchResult:
        from soba.runtimes.detection import detect

        report = self._offers() if self._offers else await detect(self._config, wish.runtimes)
        return match({"": report}, wish)

    def _carry_over(self, earlier: Runtime) -> None:
        self.runtime.auto_compact = earlier.auto_compact
        if self.reasoning:
            self.runtime.request_reasoning(self.reasoning)
