"""How providers differ outside their wire format: in naming, listing and defaulting models."""

from msgspec import Struct
from msgspec.structs import replace

from soba.config.settings import WireName
from soba.core.models import Effort


class ProviderTraits(Struct, frozen=True, kw_only=True):
    """What is particular to one provider. The defaults describe an ordinary one."""

    default_effort: Effort | None = None
    """The reasoning to request when the user sets none, from a model that supports it."""
    maker_prefixed_ids: bool = False
    """Its model ids start with the maker's name, which does not select that maker's provider."""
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

    def spellings(self, model: str) -> tuple[str, str]:
        """The two ids under which the provider may list `model`."""
        return model, model + self.implied_tag


_OLLAMA_SERVER = ProviderTraits(implied_tag=":latest", authoritative_listing=True)
_BY_ID = {
    "openai": ProviderTraits(default_effort="medium"),
    "openrouter": ProviderTraits(maker_prefixed_ids=True, public_listing=True),
    "ollama": replace(
        _OLLAMA_SERVER, start_command="ollama serve", pull_command="ollama pull MODEL"
    ),
}


def traits_of(provider_id: str | None, wire: WireName | None = None) -> ProviderTraits:
    """The traits of a provider. A custom one on Ollama's wire has those of an Ollama server."""
    other = _OLLAMA_SERVER if wire == "ollama" else ProviderTraits()
    traits = _BY_ID.get(provider_id or "", other)
    # A user's definition can give the id `ollama` to another wire, which has none of its rules.
    if wire and wire != "ollama":
        return replace(traits, implied_tag="", authoritative_listing=False)
    return traits
