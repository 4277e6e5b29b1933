"""Finding the code that probes and opens a runtime, by the runtime's id."""

import importlib
from typing import Protocol, cast

from soba.config.endpoint import find_endpoint
from soba.config.loader import Config
from soba.config.runtime_registry import runtime_entries
from soba.core.events import Emit, Notice
from soba.core.offers import RuntimeOffer, UnavailableRuntime
from soba.engine.runtime import Runtime
from soba.routing.resolve import ResolvedRuntime
from soba.runtimes.model_runtime import ModelRuntime


class RuntimeFactory(Protocol):
    """Probes and opens one kind of runtime. An entry in the runtime registry points to one."""

    async def probe(
        self, runtime_id: str, config: Config, earlier: RuntimeOffer | None
    ) -> RuntimeOffer | UnavailableRuntime | None:
        """What the runtime offers, why it cannot serve, or None if it is not worth a mention.

        It spends no tokens and has a timeout. `earlier` is its last offer, if it made one.
        """

    async def open(
        self, runtime_id: str, model: str | None, config: Config, notify: Emit, stream: bool
    ) -> Runtime:
        """Open the runtime without spending tokens. Raises ConfigError if it cannot serve."""


class ProviderFactory:
    """The factory of every provider, whose models run under Soba's own loop."""

    async def probe(
        self, runtime_id: str, config: Config, earlier: RuntimeOffer | None
    ) -> RuntimeOffer | UnavailableRuntime | None:
        """Ask the provider which models it serves."""
        from soba.runtimes.provider_offers import probe_provider

        return await probe_provider(find_endpoint(config, runtime_id), config, earlier)

    async def open(
        self, runtime_id: str, model: str | None, config: Config, notify: Emit, stream: bool
    ) -> Runtime:
        """Connect to the provider, and settle the model and its limits."""
        endpoint = find_endpoint(config, runtime_id, in_use=True)
        return await ModelRuntime.open(config, endpoint, notify, stream, model)


def factory_for(runtime_id: str, config: Config) -> RuntimeFactory:
    """The factory of a registered runtime. Any other id is taken for a provider's."""
    if not (entry := runtime_entries(config.settings).get(runtime_id)):
        return ProviderFactory()
    module, _, attribute = entry.factory.partition(":")
    return cast(RuntimeFactory, getattr(importlib.import_module(module), attribute))


async def open_runtime(
    resolved: ResolvedRuntime, config: Config, notify: Emit, stream: bool = True
) -> Runtime:
    """Open a runtime, and tell the user why if Soba picked it. Raises ConfigError."""
    factory = factory_for(resolved.id, config)
    runtime = await factory.open(resolved.id, resolved.model, config, notify, stream)
    if resolved.reason:
        message = f"Using {runtime.id}/{runtime.model}: {resolved.reason}."
        if config.given_keys:
            message += " The key that you gave names no provider, so it is unused."
        notify(Notice(code="chosen", message=message))
    return runtime
