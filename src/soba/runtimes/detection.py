"""Finding out which runtimes this machine can serve."""

import asyncio
from collections.abc import Collection

from soba.config.endpoint import configured_provider_id
from soba.config.loader import Config
from soba.config.providers import all_providers
from soba.config.runtime_registry import RUNTIMES
from soba.core.offers import MachineOffers, RuntimeOffer, UnavailableRuntime
from soba.runtimes.factory import factory_for


async def detect(
    config: Config, only: Collection[str] | None = None, earlier: Collection[RuntimeOffer] = ()
) -> MachineOffers:
    """Probe every runtime, or `only` those, all at once. No tokens are spent.

    An `earlier` offer stands if its provider fails in a way that may pass.
    """
    last = {offer.id: offer for offer in earlier}
    providers = [configured_provider_id(config), *all_providers(config.settings.registry)]
    ids = dict.fromkeys(filter(None, [*RUNTIMES, *providers]))
    wanted = [name for name in ids if only is None or name in only]
    found = await asyncio.gather(*(probe(name, config, last.get(name)) for name in wanted))
    return MachineOffers(
        tuple(one for one in found if isinstance(one, RuntimeOffer)),
        tuple(one for one in found if isinstance(one, UnavailableRuntime)),
    )


async def probe(
    runtime_id: str, config: Config, earlier: RuntimeOffer | None = None
) -> RuntimeOffer | UnavailableRuntime | None:
    """One runtime's offer, why it has none, or None for a vendor that is not set up."""
    return await factory_for(runtime_id).probe(runtime_id, config, earlier)
