"""Detects which runtimes and models the hub's own providers can offer."""

import asyncio
import logging
from typing import TypeVar

from msgspec.structs import replace

from soba.config.endpoint import configured_provider_id
from soba.config.presets import PRESET_IDS
from soba.config.providers import AUTOMATIC_VENDORS, all_providers
from soba.core.models import FREE, Pricing
from soba.core.offers import (
    FORMAT_FEATURES,
    METERED,
    RUN_FEATURES,
    MachineOffers,
    OfferedEmbeddingModel,
    OfferedModel,
    RuntimeOffer,
    UnavailableRuntime,
)
from soba.hub.state import Hub
from soba.routing.preset_selection import unnamed_ids
from soba.runtimes.detection import detect

_Model = TypeVar("_Model", OfferedModel, OfferedEmbeddingModel)

_MIN_REFRESH_SECONDS = 1
_REFRESH_SECONDS = 300
_log = logging.getLogger("soba.hub")


class HostedOffers:
    """Keeps `Hub.hosted_offers` up to date with the providers that the operator configured.

    The reason that a provider is unavailable goes to the log, and is not shown to apps.
    """

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._unavailable: tuple[UnavailableRuntime, ...] = ()
        self._unhealthy_refreshes = 0
        """How many refreshes in a row found a provider unavailable or not known to be signed in."""

    async def refresh(self) -> None:
        """Probe the providers, publish their offers, and log any that became unavailable."""
        hub, config = self._hub, self._hub.config
        custom = [provider.id for provider in config.settings.registry.custom_providers]
        # A preset's key in the environment may be there for something else, so it is not enough.
        presets = (PRESET_IDS & all_providers(config.settings.registry).keys()) - unnamed_ids(
            config
        )
        vendors = [*AUTOMATIC_VENDORS, *presets]
        wanted = list(filter(None, [*custom, *vendors, configured_provider_id(config)]))
        found = await detect(config, wanted, hub.hosted_offers.offers)
        for one in found.withheld:
            if one not in self._unavailable:
                _log.warning("%s is not offered. %s Fix: %s", one.id, one.reason, one.fix)
        self._unavailable = found.withheld
        offered = frozenset(offer.id for offer in found.offers)
        hub.hosted_runtime_ids = offered | {one.id for one in found.withheld}
        healthy = not found.withheld and all(offer.signed_in for offer in found.offers)
        self._unhealthy_refreshes = 0 if healthy else self._unhealthy_refreshes + 1
        hub.hosted_offers = MachineOffers(tuple(map(_as_hosted_offer, found.offers)))

    async def refresh_when_due(self) -> None:
        """Sleep and then refresh: sooner, with exponential backoff, if a provider is unhealthy."""
        delay = (
            _MIN_REFRESH_SECONDS * 2 ** (self._unhealthy_refreshes - 1)
            if self._unhealthy_refreshes
            else _REFRESH_SECONDS
        )
        await asyncio.sleep(min(delay, _REFRESH_SECONDS))
        await self.refresh()


def _as_hosted_offer(offer: RuntimeOffer) -> RuntimeOffer:
    """Relabel an offer as `hosted`, dropping models with no price, which a budget needs."""
    default_pricing = None if offer.cost_class in METERED else FREE
    pricing = offer.pricing or default_pricing
    return replace(
        offer,
        models=_priced(offer.models, default_pricing),
        embedding_models=_priced(offer.embedding_models, default_pricing),
        cost_class="hosted",
        capabilities=(),
        features=(*RUN_FEATURES, *FORMAT_FEATURES.values()),
        pricing=pricing,
    )


def _priced(models: tuple[_Model, ...], default: Pricing | None) -> tuple[_Model, ...]:
    relabelled = (
        replace(m, cost_class=None, pricing=m.pricing or (None if m.cost_class else default))
        for m in models
    )
    return tuple(model for model in relabelled if model.pricing)
