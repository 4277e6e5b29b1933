"""Detects which runtimes and models the hub's own providers can offer."""

import asyncio
import contextlib
import logging
import shlex
import time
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
)
from soba.hub.billing import WithheldProvider
from soba.hub.ending_causes import Ending, wording_of
from soba.hub.provider_records import Probe, ProbeRound
from soba.hub.state import Hub
from soba.routing.preset_selection import unnamed_ids
from soba.runtimes.detection import detect

_Model = TypeVar("_Model", OfferedModel, OfferedEmbeddingModel)

_MIN_REFRESH_SECONDS = 1
_REFRESH_SECONDS = 300
_FAILURE_PROBE_SECONDS = 5
"""The least time between two refreshes that failed requests bring on."""
_ASK_OPERATOR = "ask the hub's operator"
_UNPRICED = "None of its models has a known price, which a budget needs."
_log = logging.getLogger("soba.hub")


class HostedOffers:
    """Keeps `Hub.hosted_offers` up to date with the providers that the operator configured.

    The reason that a provider is unavailable goes to the log and to the operator's page. It may
    name an address, so apps are told only that the provider is unavailable.
    """

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._probes: dict[str, Probe] = {}
        self._next_failure_probe = 0.0
        self._unhealthy_refreshes = 0
        """How many refreshes in a row found the same outcomes, not all of them good."""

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
        started, earlier = time.time(), hub.hosted_offers.offers
        found = await detect(config, wanted, earlier)
        offers, withheld = [], []
        probes = {
            one.id: Probe("withheld", one.reason, _as_sentence(one.fix)) for one in found.withheld
        }
        for name in probes:
            reason = "The hub's provider is unavailable."
            ending = Ending("provider_withheld", name)
            withheld.append(WithheldProvider(name, reason, _ASK_OPERATOR, ending))
        for one in found.offers:
            offer = _as_hosted_offer(one)
            if offer.models or offer.embedding_models:
                offers.append(offer)
                # `detect` gives the earlier offer itself for a provider that did not answer.
                probes[one.id] = _probe_of(offer, is_silent=any(one is old for old in earlier))
            else:
                ending = Ending("no_priced_model", one.id)
                probes[one.id] = Probe("withheld", _UNPRICED, wording_of(ending).fix)
                withheld.append(WithheldProvider(one.id, _UNPRICED, _ASK_OPERATOR, ending))
        hub.hosted_offers = MachineOffers(tuple(offers), tuple(withheld))
        self._report(probes, started)

    @property
    def refresh_delay(self) -> int:
        """The seconds until the next refresh: few once a provider is unhealthy, and doubling."""
        if not (count := self._unhealthy_refreshes):
            return _REFRESH_SECONDS
        return min(_MIN_REFRESH_SECONDS << (count - 1), _REFRESH_SECONDS)

    async def refresh_when_due(self) -> None:
        """Refresh after `refresh_delay`, or sooner if a request to a provider fails."""
        failed = self._hub.health.provider_failed
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.refresh_delay):
                await failed.wait()
                await asyncio.sleep(self._next_failure_probe - time.monotonic())
                self._next_failure_probe = time.monotonic() + _FAILURE_PROBE_SECONDS
        failed.clear()
        await self.refresh()

    def _report(self, probes: dict[str, Probe], started: float) -> None:
        for name, probe in probes.items():
            if probe.outcome == "withheld" and probe != self._probes.get(name):
                _log.warning("%s is not offered. %s Fix: %s", name, probe.reason, probe.fix)
        if _outcomes(probes) != _outcomes(self._probes):
            self._unhealthy_refreshes = 0  # or one provider's long trouble would delay another's
        self._probes = probes
        healthy = all(probe.outcome == "good" for probe in probes.values())
        self._unhealthy_refreshes = 0 if healthy else self._unhealthy_refreshes + 1
        self._hub.health.note_probes(ProbeRound(probes, started))


def _outcomes(probes: dict[str, Probe]) -> dict[str, str]:
    return {name: probe.outcome for name, probe in probes.items()}


def _probe_of(offer: RuntimeOffer, *, is_silent: bool) -> Probe:
    if is_silent:
        fix = wording_of(Ending("connection", offer.id)).fix.format(provider=shlex.quote(offer.id))
        return Probe("silent", "The provider is unreachable or busy.", fix)
    if offer.signed_in:
        return Probe("good")
    return Probe("unconfirmed", "Only a request can show whether it accepts the hub's key.")


def _as_sentence(fix: str) -> str:
    """Word a probe's fix, which is a command, or advice with its own backticks, or empty."""
    if "`" in fix:
        return f"{fix[0].upper()}{fix[1:].rstrip('.')}."
    return f"Run `{fix}`." if fix else "Check the provider, and the hub's configuration."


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
