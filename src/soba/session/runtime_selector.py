"""Holding a session's runtime, and replacing it when the user switches or a run fails over."""

from collections.abc import Callable
from typing import get_args

from msgspec.structs import replace

from soba.config.loader import Config
from soba.config.runtime_registry import runtime_entries
from soba.core.errors import ConfigError, NoRuntime, NoRuntimeForImages
from soba.core.events import Emit, Notice, Routed
from soba.core.models import CostClass, Reasoning
from soba.core.offers import MachineOffers, RuntimeChoice, RuntimeMatchResult, RuntimeRequirements
from soba.engine.runtime import Runtime
from soba.routing.chosen_model import address_of, is_overruled, why_unavailable
from soba.routing.failover import choose_runtime, failover_notice, runtime_key, untried_choices
from soba.routing.match import match
from soba.routing.resolve import ResolvedRuntime, implicit_switch_error, resolve_runtime
from soba.runtimes.factory import open_runtime
from soba.store.log_entries import LastUsedRuntime
from soba.store.session_choices import ChosenModel

_THIS_MACHINE = ""


class RuntimeSelector:
    """Opens and switches the runtime of one session. The rules for choosing are in `routing`."""

    runtime: Runtime
    given: Runtime | None = None
    """A runtime that serves whichever is chosen, in an app's tests."""

    def __init__(
        self,
        config: Config,
        requirements: RuntimeRequirements | None,
        fallback: RuntimeRequirements,
        offers: Callable[[], MachineOffers] | None,
        stream: bool,
        notify: Emit,
    ) -> None:
        self.requirements = requirements
        """What the runtime was matched against, or None if the settings chose it."""
        self.reasoning: Reasoning | None = None
        """The user's choice inside the session, which is passed on to each new runtime."""
        self.switched = False
        """The runtime was chosen inside the session, over that of the settings."""
        self._fallback = fallback
        self._offers = offers
        self._config = config
        self._stream = stream
        self._notify = notify
        self._failed: set[str] = set()

    async def start(
        self,
        last: LastUsedRuntime | None,
        inherit_from: "RuntimeSelector | None",
        handoff: bool,
        choice: RuntimeChoice | None,
        chosen: ChosenModel | None,
    ) -> None:
        """Open the first runtime.

        For a session that is being resumed, `last` is what served it, and `chosen` is the model
        that the user chose in it.
        """
        if chosen and not (choice or self.requirements) and self._can_return_to(chosen):
            self.runtime = await self._open(chosen.runtime, chosen.model)
        elif inherit_from and (inherit_from.switched or not last):
            self.runtime = await self._open(inherit_from.runtime.id, inherit_from.runtime.model)
        elif choice:
            self.runtime = await self._open(choice.runtime, choice.model)
        elif self.requirements:
            matched = await self._match(self.requirements)
            best = choose_runtime(matched, last.runtime if last else None, handoff=handoff)
            self.runtime = await self._open(best.runtime, best.model)
        else:
            self.runtime = await self._open_configured(last)
        if inherit_from:
            self.reasoning, self.switched = inherit_from.reasoning, inherit_from.switched
            self._copy_choices(inherit_from.runtime)

    def as_choice(self) -> ChosenModel:
        """The current runtime and model, as a session saves the user's choice."""
        runtime = self.runtime
        address = "" if self.given else address_of(self._config, runtime.id)
        return ChosenModel(runtime.id, runtime.model, address)

    def request_reasoning(self, requested: Reasoning) -> None:
        """Set the reasoning for this runtime and for any later one."""
        self.reasoning = requested
        self.runtime.request_reasoning(requested)

    async def switch(self, runtime_id: str, model: str | None) -> None:
        """Replace the runtime. If the new one cannot be opened, nothing changes."""
        earlier = self.runtime
        is_agent = runtime_id in runtime_entries(self._config.settings)
        if model is None and not is_agent:  # the configured model is another's
            wanted = RuntimeRequirements(accept=get_args(CostClass), runtimes=(runtime_id,))
            model = choose_runtime(await self._match(wanted), None, handoff=False).model
        self.runtime = await self._open(runtime_id, model)
        self.switched = True
        self._copy_choices(earlier)
        await earlier.aclose()

    async def match_for_images(self, *, may_move: bool) -> None:
        """Pass over models with no vision from now on, this one too. Raises ConfigError."""
        if self.requirements:
            wanted = replace(self.requirements, has_images=True)
            if not self.runtime.supports_images:
                matched = await self._match(wanted)
                try:
                    best = choose_runtime(matched, self.runtime.id, handoff=may_move)
                except NoRuntime as error:
                    raise NoRuntimeForImages(error.passed_over, error.headline) from None
                await self.switch(best.runtime, best.model)
            self.requirements = wanted
        if self.runtime.supports_images:  # or else the images are about to be refused
            self._fallback = replace(self._fallback, has_images=True)

    async def suggestion(self) -> RuntimeChoice | None:
        """The best replacement of any cost class for the failed runtime, to offer a person."""
        anything = RuntimeRequirements(
            accept=("subscription", "local", "own-key"), needs=("files",)
        )
        return next(iter(await self._alternatives(anything)), None)

    async def fail_over(self, why: str) -> bool:
        """Switch to the best alternative that opens, and say whether there was one."""
        failed = self.runtime.id
        for choice in await self._alternatives(self.requirements or self._fallback):
            try:
                await self.switch(choice.runtime, choice.model)
            except ConfigError:
                continue
            self._notify(failover_notice(choice, failed, why))
            self._notify(self.routed_event())
            return True
        return False

    def forget_failures(self) -> None:
        """Let the runtimes that failed in the last run be tried again."""
        self._failed.clear()

    def routed_event(self) -> Routed:
        """The event that names the current runtime as the outcome of a match."""
        runtime = self.runtime
        return Routed(runtime=runtime.id, model=runtime.model, cost_class=runtime.cost_class)

    async def aclose(self) -> None:
        """Close the current runtime."""
        await self.runtime.aclose()

    def _can_return_to(self, chosen: ChosenModel) -> bool:
        if is_overruled(self._config, chosen):
            return False
        if reason := why_unavailable(self._config, chosen):
            name = f"{chosen.runtime}/{chosen.model}"
            message = f"This session cannot return to {name}, which was chosen in it: {reason}."
            self._notify(Notice(code="resumed_model", message=message, level="warning"))
        return not reason

    async def _alternatives(self, requirements: RuntimeRequirements) -> list[RuntimeChoice]:
        self._failed.add(runtime_key(_THIS_MACHINE, self.runtime.id))
        return untried_choices(await self._match(requirements, self.runtime.id), self._failed)

    async def _open(self, runtime_id: str, model: str | None) -> Runtime:
        if self.given:
            return self.given
        resolved = ResolvedRuntime(runtime_id, model)
        return await open_runtime(resolved, self._config, self._notify, self._stream)

    async def _open_configured(self, last: LastUsedRuntime | None) -> Runtime:
        config = self._config
        resolved = await resolve_runtime(config, last)
        runtime = await open_runtime(resolved, config, self._notify, self._stream)
        if last and (error := implicit_switch_error(config, last, runtime.id, runtime.cost_class)):
            await runtime.aclose()
            raise ConfigError(error)
        return runtime

    async def _match(
        self, requirements: RuntimeRequirements, in_use: str | None = None
    ) -> RuntimeMatchResult:
        from soba.runtimes.detection import detect

        if self._offers:
            offers = self._offers()
        else:
            offers = await detect(self._config, requirements.runtimes, in_use=in_use)
        return match({_THIS_MACHINE: offers}, requirements)

    def _copy_choices(self, earlier: Runtime) -> None:
        self.runtime.auto_compact = earlier.auto_compact
        if self.reasoning:
            self.runtime.request_reasoning(self.reasoning)
