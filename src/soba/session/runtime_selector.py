"""Holding a session's runtime, and replacing it when the user switches or a run fails over."""

from collections.abc import Callable
from itertools import takewhile
from typing import get_args

from msgspec.structs import replace

from soba.config.endpoint import find_endpoint
from soba.config.loader import Config
from soba.config.provider_traits import traits_of
from soba.config.providers import all_providers
from soba.config.runtime_registry import runtime_entries
from soba.config.validation import did_you_mean
from soba.core.errors import ConfigError, NoRuntime, NoRuntimeForImages
from soba.core.events import Emit, Notice, Routed
from soba.core.models import CostClass, Reasoning
from soba.core.offers import (
    METERED,
    MachineOffers,
    RuntimeChoice,
    RuntimeMatchResult,
    RuntimeRequirements,
)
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
    starts_as_configured = False
    """Whether the settings name the first runtime even though there are `requirements`."""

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
        elif self.requirements and not self.starts_as_configured:
            current = last.runtime if last else None
            matched = await self._match(self.requirements, staying_on=current)
            best = choose_runtime(matched, current, handoff=handoff)
            self.runtime = await self._open(best.runtime, best.model)
        else:
            self.runtime = await self._close_unless_accepted(await self._open_configured(last))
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
        self.runtime = await self._open(runtime_id, model or await self._default_model(runtime_id))
        self.switched = True
        self._copy_choices(earlier)
        await earlier.aclose()

    async def match_for_images(self, *, may_move: bool) -> None:
        """Pass over models with no vision from now on, this one too. Raises ConfigError."""
        if self.requirements:
            wanted = replace(self.requirements, has_images=True)
            if not self.runtime.supports_images:
                matched = await self._match(wanted, staying_on=self.runtime.id)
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
        """Switch to the best alternative that opens, and say whether there was one.

        `why` is a sentence that starts with the current runtime's id.
        """
        while choices := await self._alternatives(self.requirements or self._fallback):
            try:
                await self.switch(choices[0].runtime, choices[0].model)
            except ConfigError:
                self._failed.add(runtime_key(_THIS_MACHINE, choices[0].runtime))
                continue
            self._notify(failover_notice(choices[0], why))
            self._notify(self.routed_event())
            return True
        return False

    async def open_beside(self, runtime_id: str | None, model: str | None, notify: Emit) -> Runtime:
        """Open a runtime for a sub-agent, which its caller must close. Raises SobaError.

        `model` may start with its runtime's id. With no runtime named, it is the session's.
        """
        if self.given:
            return self.given
        from soba.runtimes.detection import runtime_ids

        prefix, slash, rest = (model or "").partition("/")
        is_prefixed = prefix == runtime_id if runtime_id else prefix in runtime_ids(self._config)
        if slash and is_prefixed:
            runtime_id = prefix
            model = model if str(model).startswith(traits_of(prefix).whole_ids) else rest
        runtime_id = runtime_id or self.runtime.id
        if runtime_id not in (known := runtime_ids(self._config)):
            raise ConfigError(
                f"There is no runtime `{runtime_id}`.{did_you_mean(runtime_id, known)}"
            )
        self._require_accepted(runtime_id, _metered_providers(self._config).get(runtime_id))
        resolved = ResolvedRuntime(runtime_id, model or await self._default_model(runtime_id))
        opened = await open_runtime(resolved, self._config, notify, self._stream)
        return await self._close_unless_accepted(opened)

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

    async def _default_model(self, runtime_id: str) -> str | None:
        """A provider's own default, as the configured model may be another's."""
        if runtime_id in runtime_entries(self._config.settings):
            return None
        wanted = RuntimeRequirements(accept=get_args(CostClass), runtimes=(runtime_id,))
        return choose_runtime(await self._match(wanted), None, handoff=False).model

    def _require_accepted(self, runtime_id: str, cost_class: CostClass | None) -> None:
        """Raise ConfigError if a runtime that was named, and not matched, is not accepted."""
        if not (wanted := self.requirements):
            return
        if wanted.runtimes and runtime_id not in wanted.runtimes:
            raise ConfigError(
                f"{runtime_id} is not among `runtimes`: {', '.join(wanted.runtimes)}."
            )
        if cost_class and cost_class not in wanted.accept:
            raise ConfigError(
                f"The cost class of {runtime_id} is {cost_class}, "
                f"which is not in `accept`: {', '.join(wanted.accept)}."
            )

    async def _close_unless_accepted(self, runtime: Runtime) -> Runtime:
        """Only an opened runtime knows its cost class for certain."""
        try:
            self._require_accepted(runtime.id, runtime.cost_class)
        except ConfigError:
            await runtime.aclose()
            raise
        return runtime

    async def _match(
        self,
        requirements: RuntimeRequirements,
        in_use: str | None = None,
        *,
        staying_on: str | None = None,
    ) -> RuntimeMatchResult:
        """Match against the machine. A metered provider is contacted only if it could come first.

        So the result may lack such providers. Runtimes that have failed in this run do not count.
        """
        if self._offers:
            return match({_THIS_MACHINE: self._offers()}, requirements)
        from soba.runtimes.detection import detect

        config, only = self._config, requirements.runtimes
        free_first = tuple(takewhile(lambda one: one not in METERED, requirements.accept))
        if free_first and (metered := _metered_providers(config)):
            offers = await detect(config, only, in_use=in_use, skipping=metered)
            matched = match({_THIS_MACHINE: offers}, requirements)
            choices = untried_choices(matched, self._failed if in_use else ())
            stays = staying_on is None or any(one.runtime == staying_on for one in choices)
            if stays and choices and choices[0].cost_class in free_first:
                return matched
        return match({_THIS_MACHINE: await detect(config, only, in_use=in_use)}, requirements)

    def _copy_choices(self, earlier: Runtime) -> None:
        self.runtime.auto_compact = earlier.auto_compact
        if self.reasoning:
            self.runtime.request_reasoning(self.reasoning)


def _metered_providers(config: Config) -> dict[str, CostClass]:
    """The providers that are set up and charge for every model, which their settings tell."""
    endpoints = (find_endpoint(config, name) for name in all_providers(config.settings.registry))
    metered = (one for one in endpoints if one.cost_class in METERED and not one.lacks_key)
    return {one.provider.id: one.cost_class for one in metered}
