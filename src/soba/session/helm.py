"""Which runtime serves a session: the first, the ones that the user moves to, and fallbacks."""

from collections.abc import Callable
from typing import get_args

from msgspec.structs import replace

from soba.config.endpoint import configured_id, find_endpoint
from soba.config.layers import Config
from soba.config.providers import AGENTS, registered
from soba.core.errors import ConfigError, NoRuntime
from soba.core.events import Emit, Routed
from soba.core.models import CostClass, Reasoning
from soba.core.offers import Choice, Report, Route, Wish
from soba.routing.match import going_on, match
from soba.runtimes.base import Runtime
from soba.runtimes.choice import open_runtime

SPENT = ("plan_limit", "quota", "rate_limit")
"""The failures that another runtime does not share."""

_CHOOSERS = ("runtime", "provider", "model", "baseUrl")


class Helm:
    runtime: Runtime

    def __init__(
        self,
        config: Config,
        wish: Wish | None,
        fallback: Wish,
        offers: Callable[[], Report] | None,
        stream: bool,
        notify: Emit,
    ) -> None:
        self.wish = wish
        self._fallback = fallback
        self._offers = offers
        self.reasoning: Reasoning | None = None
        """The user's choice inside the session, which goes along to each new runtime."""
        self._config = config
        self._stream = stream
        self._notify = notify
        self._failed: set[str] = set()

    async def start(
        self,
        last: tuple[str, str] | None,
        like: "Helm | None",
        may_move: bool,
        choice: Choice | None,
    ) -> None:
        """`last` is the runtime and the model that a session which goes on was last served by."""
        config, wish = self._config, self.wish
        chosen: tuple[str, str | None] | None = None
        if like:
            chosen = (like.runtime.id, like.runtime.model)
        elif choice:
            chosen = (choice.runtime, choice.model)
        elif wish:
            route = await self._route(wish)
            staying = [one for one in route.choices if last and one.runtime == last[0]]
            if last and not (staying or may_move):
                route = await self._route(
                    replace(wish, runtimes=tuple({last[0]} & set(wish.runtimes or last[:1])))
                )
                raise NoRuntime(
                    route.passed_over,
                    f"The session is on {last[0]}, and stays there without `handoff`.",
                )
            if not route.choices:
                raise NoRuntime(route.passed_over)
            best = (staying or route.choices)[0]
            chosen = (best.runtime, best.model)
        elif last and self._stays(last[0]):
            chosen = last
        self.runtime = await open_runtime(config, self._notify, self._stream, chosen)
        if like:
            self.reasoning = like.reasoning
            self._carry_over(like.runtime)

    def _stays(self, last: str) -> bool:
        """Whether a session goes on with its own runtime, and not with the configured one."""
        config = self._config
        if any(config.sources.get(key) in ("env", "flag") for key in _CHOOSERS):
            return False
        if last not in (*AGENTS, *registered(config.settings.registry)):
            return False
        if last in AGENTS or config.settings.runtime in AGENTS:
            return True
        if (usual := configured_id(config)) == last:
            return False
        # What was kept on this machine, at no cost, leaves it only if someone says so.
        return _is_local(config, last) and not (usual and _is_local(config, usual))

    def request_reasoning(self, requested: Reasoning) -> None:
        self.reasoning = requested
        self.runtime.request_reasoning(requested)

    async def switch(self, runtime: str, model: str | None) -> None:
        """If the new one cannot be opened, nothing changes."""
        earlier = self.runtime
        if model is None and runtime not in AGENTS:  # what was configured is for another runtime
            route = await self._route(Wish(accept=get_args(CostClass), runtimes=(runtime,)))
            if not route.choices:
                raise NoRuntime(route.passed_over)
            model = route.choices[0].model
        self.runtime = await open_runtime(
            self._config, self._notify, self._stream, (runtime, model)
        )
        self._carry_over(earlier)
        await earlier.aclose()

    async def alternatives(self, wish: Wish | None = None) -> list[Choice]:
        """What could take over from the current runtime, which has failed. The best first."""
        self._failed.add(self.runtime.id)
        route = await self._route(wish or self.wish or self._fallback)
        return [choice for choice in route.choices if choice.runtime not in self._failed]

    async def suggestion(self) -> Choice | None:
        """The best alternative of any cost class, for a person who is then asked."""
        choices = await self.alternatives(
            Wish(accept=("subscription", "local", "own-key"), needs=("files",))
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
            self._notify(going_on(choice, failed, why))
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

    async def _route(self, wish: Wish) -> Route:
        from soba.runtimes.detection import detect

        report = self._offers() if self._offers else await detect(self._config, wish.runtimes)
        return match({"": report}, wish)

    def _carry_over(self, earlier: Runtime) -> None:
        self.runtime.auto_compact = earlier.auto_compact
        if self.reasoning:
            self.runtime.request_reasoning(self.reasoning)


def _is_local(config: Config, provider: str) -> bool:
    return find_endpoint(config, provider).cost_class == "local"
