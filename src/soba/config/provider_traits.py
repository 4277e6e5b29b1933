"""How providers differ outside their wire format: in naming, listing and defaulting models."""

from msgspec import Struct
from msgspec.structs import replace

from soba.config.presets import PRESET_IDS, Preset, built_in_id
from soba.config.providers import AUTOMATIC_VENDORS, env_value
from soba.config.settings import ProviderDefinition, WireName
from soba.core.models import Effort


class ProviderTraits(Struct, frozen=True, kw_only=True):
    """What is particular to one provider. The defaults describe an ordinary one."""

    default_effort: Effort | None = None
    """The reasoning to request when the user sets none, from a model that supports it."""
    maker_prefixed_ids: bool = False
    """Its model ids start with the maker's name, which does not select that maker's provider."""
    whole_ids: tuple[str, ...] = ()
    """How those of its model ids start that no provider serves without their prefix."""
    renamed_models: dict[str, str] = {}
    """The present id of each model that it still serves, unlisted, under a former one."""
    public_listing: bool = False
    """It lists its models whatever the key, so a listing does not prove the key."""
    start_command: str | None = None
    """What starts its server, if that runs on the user's machine."""
    pull_command: str | None = None
    """What gets it a model."""
    implied_tag: str = ""
    """The suffix that a model's name may leave out."""
    authoritative_listing: bool = False
    """It serves only the models that it lists, and refuses tools that one cannot use."""
    embedding_listing: str | None = None
    """The route that lists its embedding models, if its usual list leaves them out."""
    refuses_long_embedding_input: bool = False
    """It is known to refuse an input that is too long to embed, where others cut it short."""

    def spellings(self, model: str) -> tuple[str, str]:
        """The two ids under which the provider may list `model`."""
        return model, self.renamed_models.get(model, model + self.implied_tag)


_OLLAMA_SERVER = ProviderTraits(
    implied_tag=":latest", authoritative_listing=True, refuses_long_embedding_input=True
)
_OPEN_MODEL_HOST = ProviderTraits(maker_prefixed_ids=True, whole_ids=("openai/gpt-oss-",))
_BY_ID = {
    "deepseek": ProviderTraits(renamed_models={"deepseek-v4-flash": "deepseek-flash"}),
    "openai": ProviderTraits(default_effort="medium"),
    "openrouter": ProviderTraits(
        maker_prefixed_ids=True, public_listing=True, embedding_listing="/embeddings/models"
    ),
    "ollama": replace(
        _OLLAMA_SERVER, start_command="ollama serve", pull_command="ollama pull MODEL"
    ),
    "groq": replace(_OPEN_MODEL_HOST, whole_ids=(*_OPEN_MODEL_HOST.whole_ids, "groq/compound")),
    "together": _OPEN_MODEL_HOST,
    "vertex": ProviderTraits(maker_prefixed_ids=True),
    "lmstudio": replace(_OPEN_MODEL_HOST, start_command="lms server start"),
    "llamacpp": replace(
        _OPEN_MODEL_HOST,
        start_command="llama-server -m MODEL.gguf",
        refuses_long_embedding_input=True,
    ),
    "vllm": replace(
        _OPEN_MODEL_HOST, start_command="vllm serve MODEL", refuses_long_embedding_input=True
    ),
}


def traits_of(provider_id: str | None, wire: WireName | None = None) -> ProviderTraits:
    """The traits of a provider. A custom one on Ollama's wire has those of an Ollama server."""
    other = _OLLAMA_SERVER if wire == "ollama" else ProviderTraits()
    # No preset is on Ollama's wire, so a preset's id there is a user's provider.
    is_namesake = wire == "ollama" and provider_id in PRESET_IDS
    traits = other if is_namesake else _BY_ID.get(provider_id or "", other)
    # A user's definition can give the id `ollama` to another wire, which has none of its rules.
    if wire and wire != "ollama":
        if provider_id == "ollama":
            traits = replace(traits, refuses_long_embedding_input=False)
        return replace(traits, implied_tag="", authoritative_listing=False)
    return traits


def traits_for(provider: ProviderDefinition | None) -> ProviderTraits:
    """The traits of a definition. A user's one gets none from a preset with the same id."""
    if not provider:
        return ProviderTraits()
    return traits_of(provider.cloud or built_in_id(provider), provider.adapter)


def may_be_gateway(provider: ProviderDefinition | None) -> bool:
    """Whether a model id such as `groq/compound` or `azure/gpt-4` could be one of its own.

    So it could anywhere but at a preset, or at a vendor that serves only its own models.
    """
    if isinstance(provider, Preset):
        return False
    if not provider or not (vendor := AUTOMATIC_VENDORS.get(provider.id)):
        return True
    if provider.id == "anthropic" and env_value("ANTHROPIC_BASE_URL"):
        return True
    return provider.base_url != vendor.base_url or traits_for(provider).maker_prefixed_ids
