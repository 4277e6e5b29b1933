"""What the hub's own providers offer, kept up to date."""

import asyncio
import logging

from msgspec.structs import replace

from soba.config.endpoint import configured_provider_id
from soba.config.providers import VENDORS
from soba.core.models import FREE
from soba.core.offers import METERED, MachineOffers, Offer, UnavailableRuntime
from soba.hub.state import Hub
from soba.runtimes.detection import detect

_SOONEST_SECONDS = 1
_USUAL_SECONDS = 300
_log = logging.getLogger("soba.hub")


class HostedOffers:
    """Only what the operator has set up. Why one is withheld is for the log, and not for apps."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._withheld: tuple[UnavailableRuntime, ...] = ()
        self._doubts = 0
        """How many times in a row some provider has not shown itself to be well."""

    async def refresh(self) -> None:
        hub, config = self._hub, self._hub.config
        own = [provider.id for provider in config.settings.registry.custom_providers]
        wanted = list(filter(None, [*own, *VENDORS, configured_provider_id(config)]))
        found = await detect(config, wanted, hub.hosted.offers)
        for one in found.withheld:
            if one not in self._withheld:
                _log.warning("%s is not offered. %s Fix: %s", one.id, one.reason, one.fix)
        self._withheld = found.withheld
        well = not found.withheld and all(offer.signed_in for offer in found.offers)
        self._doubts = 0 if well else self._doubts + 1
        hub.hosted = MachineOffers(tuple(map(_hosted, found.offers)))

    async def refresh_when_due(self) -> None:
        sooner = _SOONEST_SECONDS * 2 ** (self._doubts - 1) if self._doubts else _USUAL_SECONDS
        await asyncio.sleep(min(sooner, _USUAL_SECONDS))
        await self.refresh()


def _hosted(offer: Offer) -> Offer:
    """With only the models that have a price, which a budget needs."""
    usual = None if offer.cost_class in METERED else FREE
    priced = (
        replace(m, cost_class=None, pricing=m.pricing or (None if m.cost_class else usual))
        for m in offer.models
    )
    models = tuple(model for model in priced if model.pricing)
    pricing = offer.pricing or usual
    return replace(offer, models=models, cost_class="hosted", capabilities=(), pricing=pricing)
