"""Finding out which runtimes this machine can serve."""

import asyncio
from collections.abc import Collection

from soba.config.endpoint import configured_provider_id, find_endpoint
from soba.config.loader import Config
from soba.config.preset_use import has_own_set_up
from soba.config.providers import AUTOMATIC_VENDORS, all_providers
from soba.config.runtime_registry import runtime_entries
from soba.core.offers import MachineOffers, RuntimeOffer, UnavailableRuntime
from soba.routing.preset_selection import available_presets, unnamed_ids
from soba.runtimes.factory import factory_for


async def detect(
    config: Config,
    only: Collection[str] | None = None,
    earlier: Collection[RuntimeOffer] = (),
    *,
    search: bool = False,
    in_use: str | None = None,
    skipping: Collection[str] = (),
) -> MachineOffers:
    """Probe every runtime, or `only` those, all at once. No tokens are spent.

    An `earlier` offer stands if its provider fails in a way that may pass. A preset that is
    named neither in `only` nor by the user is offered only if the machine has nothing else. With
    `search`, such a preset is otherwise reported as withheld. `in_use` is the runtime that a
    session is on, which counts as something else even if it has just stopped. The runtimes in
    `skipping` are not contacted, and not reported.
    """
    last = {offer.id: offer for offer in earlier}
    ids = runtime_ids(config)
    unnamed = unnamed_ids(config)
    wanted = [name for name in ids if (name not in unnamed if only is None else name in only)]
    probed = [name for name in wanted if name not in skipping]
    found = await asyncio.gather(*(probe(name, config, last.get(name)) for name in probed))
    if only is None:
        can_run = (isinstance(one, RuntimeOffer) and not one.only_embeds for one in found)
        has_other = any(can_run) or in_use in wanted or probed != wanted
        is_bare = not (has_other or _is_set_up(config))
        if is_bare or search:
            offers = await _preset_offers(config, {*unnamed} - {*skipping})
            found += offers if is_bare else [_not_named(offer) for offer in offers]
    return MachineOffers(
        tuple(one for one in found if isinstance(one, RuntimeOffer)),
        tuple(one for one in found if isinstance(one, UnavailableRuntime)),
    )


def runtime_ids(config: Config) -> list[str]:
    """The id of every agent and provider, in the order in which `detect` reports them."""
    providers = [configured_provider_id(config), *all_providers(config.settings.registry)]
    return list(dict.fromkeys(filter(None, [*runtime_entries(config.settings), *providers])))


def _is_set_up(config: Config) -> bool:
    """Whether the user has set up something other than a preset, even if it is failing now."""
    has_key = any(find_endpoint(config, name).has_key for name in AUTOMATIC_VENDORS)
    return has_key or has_own_set_up(config.settings)


async def _preset_offers(config: Config, names: Collection[str]) -> list[RuntimeOffer]:
    wanted = [one.provider.id for one in available_presets(config) if one.provider.id in names]
    found = await asyncio.gather(*(probe(name, config) for name in wanted))
    return [one for one in found if isinstance(one, RuntimeOffer)]


def _not_named(offer: RuntimeOffer) -> UnavailableRuntime:
    reason = "It is ready, but is used only where it is named."
    return UnavailableRuntime(offer.id, reason, f"soba provider use {offer.id}")


async def probe(
    runtime_id: str, config: Config, earlier: RuntimeOffer | None = None
) -> RuntimeOffer | UnavailableRuntime | None:
    """One runtime's offer, why it has none, or None for a vendor that is not set up."""
    return await factory_for(runtime_id, config).probe(runtime_id, config, earlier)
