"""Resolving the id, limits and prices of the model that a session is about to use."""

from soba.config.endpoint import ProviderEndpoint
from soba.config.loader import Config
from soba.config.presets import built_in_id, is_local_server
from soba.config.provider_traits import traits_of
from soba.config.providers import VENDORS
from soba.core.errors import ConfigError, ModelError
from soba.core.events import Emit, Notice
from soba.core.models import DefaultReasoning
from soba.models.connection import ProviderHttpClient
from soba.models.discovery import chat_models, discover_all_models, discover_embedding_listing
from soba.models.listing import ListedModel
from soba.models.model_info import ModelInfo, find_definition, find_listing, resolve_model_info
from soba.models.profiles import refreshed_file_problem
from soba.routing.resolve import defined_default, embedded_model, listed_default, shipped_default


def describe_embedded_model(
    config: Config, endpoint: ProviderEndpoint, model: str | None
) -> ModelInfo:
    """Describe a model of the embedded provider, without downloading or loading it."""
    from soba.models import embedded

    model = embedded_model(config, model)
    embedded.check(model)
    return resolve_model_info(
        endpoint, model, [], config.settings.window_override or embedded.DEFAULT_WINDOW
    )


async def describe_served_model(
    config: Config, connection: ProviderHttpClient, model: str | None, notify: Emit
) -> ModelInfo:
    """Describe a provider's model or its default, asking the server only if that adds anything."""
    settings, endpoint = config.settings, connection.endpoint
    provider = endpoint.provider
    model = model or defined_default(provider)

    url_overridden = (
        built_in_id(provider) in VENDORS
        and endpoint.has_key
        and config.sources.get("baseUrl") in ("env", "flag")
    )
    if (
        url_overridden
        and provider.base_url == settings.base_url
        and not (endpoint.key and endpoint.key == settings.api_key)
    ):
        message = (
            f"The provider is {provider.id}, so its key goes to {connection.address}. "
            "For an endpoint of its own, add: --provider custom"
        )
        notify(Notice(code="address", message=message, level="warning"))

    if ignored := refreshed_file_problem():
        notify(Notice(code="catalogue", message=ignored, level="warning"))
    if endpoint.address_note:
        notify(Notice(code="address", message=endpoint.address_note))

    listing: list[ListedModel] = []
    if not model or _needs_listing(config, connection, model):
        traits = traits_of(provider.id, provider.adapter)
        # The user can add a model to these while this process runs.
        may_be_new = traits.authoritative_listing or is_local_server(provider)
        try:
            expected = traits.spellings(model) if model and may_be_new else ()
            listing = await discover_all_models(connection, expected=expected)
            if model and not find_listing(endpoint, model, listing):
                listing = [*listing, *await discover_embedding_listing(connection)]
        except ModelError as error:
            problem = f"Cannot list the models of {connection.address}: {error}."
            if not (model or shipped_default(provider)):
                raise ConfigError(
                    f"{problem} Start the server, or name a model: --model ID"
                ) from error
            # The request that follows fails in the same way, and says so once.
            if error.code not in ("connection", "auth"):
                notify(Notice(code="discovery", message=problem))

    model = model or _default_model(connection, chat_models(endpoint, listing))
    info = resolve_model_info(endpoint, model, listing, settings.window_override)
    if info.embeds:  # the user's window and cost limit are meant for runs
        return resolve_model_info(endpoint, model, listing)
    if settings.max_cost and not info.pricing:
        raise ConfigError(
            f"`maxCost` cannot be kept, as the price of {info.id} is unknown. "
            "Give the model a `pricing` in its provider's definition, or drop the limit. "
            "If the model is new, run: soba models --refresh"
        )
    if info.cheaper_off_peak:
        message = f"{info.id} is cheaper off-peak, so the cost that is shown is an upper bound."
        notify(Notice(code="peak_price", message=message))
    if info.assumed:
        message = (
            f"The context window of {info.id} is unknown, so ~{info.context_window} tokens are "
            "assumed. Set it with --context-window, or if the model is new, "
            "run: soba models --refresh"
        )
        notify(Notice(code="assumed_window", message=message, level="warning"))
    if info.tools is False:
        message = f"{info.id} cannot call tools, so it can only answer, and gets none."
        notify(Notice(code="no_tools", message=message, level="warning"))
    elif info.may_ignore_tools:
        message = (
            f"The chat template of {info.id} has no tools, so the model may never see them. "
            "Start llama-server with another model, or with: --jinja --chat-template-file FILE"
        )
        notify(Notice(code="no_tools", message=message, level="warning"))
    return info


def _needs_listing(config: Config, connection: ProviderHttpClient, model: str) -> bool:
    """Whether the server's list of models would add enough to be worth waiting for."""
    settings, endpoint = config.settings, connection.endpoint
    known = resolve_model_info(endpoint, model, [], settings.window_override)
    definition = find_definition(endpoint, model)
    # Anywhere but at the vendor, the server's own window outranks the published one.
    window_is_certain = (
        settings.window_override
        or (definition and definition.context_window)
        or connection.is_vendor_url
    )
    return bool(
        known.assumed
        or not window_is_certain
        or is_local_server(endpoint.provider)
        or traits_of(endpoint.provider.id, endpoint.provider.adapter).authoritative_listing
        or ((settings.max_cost or known.embeds) and not known.pricing)
        or (settings.reasoning not in (None, DefaultReasoning()) and not known.reasoning)
    )


def _default_model(connection: ProviderHttpClient, listing: list[ListedModel]) -> str:
    if model := listed_default(connection.endpoint, listing):
        return model
    listed_ids = ", ".join(entry.id for entry in listing[:20]) or "none"
    raise ConfigError(f"Name a model with --model. {connection.address} lists: {listed_ids}.")
