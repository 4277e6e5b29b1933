"""Probing and opening an agent runtime, given its driver."""

import asyncio

from msgspec.structs import replace

from soba.config.loader import Config
from soba.config.runtime_registry import runtime_entries
from soba.core.errors import ConfigError, ModelError
from soba.core.events import Emit
from soba.core.models import DefaultReasoning
from soba.core.offers import METERED, RuntimeOffer, UnavailableRuntime
from soba.routing.resolve import agent_model
from soba.runtimes.agents.driver import AgentDriver, find_program
from soba.runtimes.agents.runtime import AgentRuntime


class AgentFactory:
    """The `RuntimeFactory` of an agent's command line."""

    def __init__(self, driver: AgentDriver) -> None:
        self._driver = driver

    async def probe(
        self, runtime_id: str, config: Config, earlier: RuntimeOffer | None = None
    ) -> RuntimeOffer | UnavailableRuntime:
        """Ask the installed program what it offers, and who pays."""
        driver = self._driver
        if not (program := find_program(driver, config)):
            reason = f"`{driver.program}` is not installed."
            return UnavailableRuntime(runtime_id, reason, driver.install_command)
        fix = f"{driver.program} --version"
        try:
            async with asyncio.timeout(driver.probe_seconds):
                found = await driver.probe(program)
        except TimeoutError:
            reason = f"It did not answer in {driver.probe_seconds:g} s."
            return UnavailableRuntime(runtime_id, reason, fix)
        except ModelError as error:
            return UnavailableRuntime(runtime_id, str(error), fix)
        if isinstance(found, RuntimeOffer) and (default := agent_model(config, runtime_id)):
            return replace(found, default_model=default)
        return found

    async def open(
        self, runtime_id: str, model: str | None, config: Config, notify: Emit, stream: bool
    ) -> AgentRuntime:
        """Check that the agent can serve within the user's limits. No process stays running."""
        entry, settings = runtime_entries(config.settings)[runtime_id], config.settings
        offer, program = await self.probe(runtime_id, config), find_program(self._driver, config)
        if isinstance(offer, UnavailableRuntime):
            raise ConfigError(f"{entry.name} cannot be used. {offer.reason} Run: {offer.fix}")
        assert program
        model = agent_model(config, runtime_id, model)
        runtime = AgentRuntime(self._driver, program, offer, model, settings, notify)
        priced = runtime.model_info.pricing or entry.reports_cost
        if settings.max_cost and (reason := runtime.why_cost_is_unlimited):
            raise ConfigError(reason)
        if settings.max_cost and offer.cost_class in METERED and not priced:
            raise ConfigError(
                f"`maxCost` cannot be kept, as the price of {runtime.model_info.id} is unknown. "
                "Choose another model, or drop the limit."
            )
        runtime.request_reasoning(settings.reasoning or DefaultReasoning())
        return runtime
