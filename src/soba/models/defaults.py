"""The model that a provider serves when none is named."""

from collections.abc import Sequence

from soba.config.endpoint import Endpoint
from soba.config.providers import VENDORS
from soba.config.settings import ProviderDefinition
from soba.core.offers import METERED
from soba.models.catalog import ModelInfo
from soba.models.listing import ModelListing
from soba.models.profiles import vendors_of


def shipped_default(provider: ProviderDefinition) -> str | None:
    """The default that Soba ships with, which the vendor can retire."""
    vendor = VENDORS.get(provider.id)
    return vendor.default_model if vendor and not provider.models else None


def own_default(provider: ProviderDefinition) -> str | None:
    """The user's choice in a definition, which holds whatever is listed."""
    if provider.default_model and provider.default_model != shipped_default(provider):
        return provider.default_model
    return next((model.id for model in provider.models), None)


def listed_default(endpoint: Endpoint, models: Sequence[ModelListing | ModelInfo]) -> str | None:
    """None among several at an endpoint that may charge, as there the user chooses."""
    shipped = shipped_default(endpoint.provider)
    if shipped and (not models or any(model.id == shipped for model in models)):
        return shipped
    if not shipped and endpoint.cost_class in METERED and len(models) > 1:
        return None

    def doubts(model: ModelListing | ModelInfo) -> tuple[bool, bool]:
        # A vendor also lists models for embeddings and speech, and those have no profile.
        unknown = shipped is not None and endpoint.provider.id not in vendors_of(model.id)
        return model.tools is False, unknown

    ranked = sorted((model for model in models if not model.remote), key=doubts)
    return ranked[0].id if ranked else None
