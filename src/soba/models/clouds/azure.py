"""Azure OpenAI and Microsoft Foundry: the addresses that the portal shows, keys and Entra ID."""

import re
from urllib.parse import SplitResult, quote, unquote

from msgspec import Struct
from msgspec.structs import replace

from soba.config.cloud_providers import RESOURCE, first_variable
from soba.config.endpoint import ProviderEndpoint
from soba.config.settings import ProviderDefinition, WireName
from soba.core.errors import ConfigError
from soba.core.secrets import register_secret
from soba.models.authentication import HttpRequest
from soba.models.clouds.authenticator import (
    CloudAuthenticator,
    body_fields,
    split_address,
    with_bearer,
    with_route,
)

# What may follow a resource's root, or the prefix that a gateway puts before it.
_API_PATH = (
    r"(/api/projects/[^/]+)?"
    r"(?:(?P<anthropic>/anthropic)(/v1)?(/messages)?"
    r"|(?P<inference>/models)(/chat/completions)?"
    r"|(?P<openai>/openai)?(?P<v1>/v1)?(/deployments/(?P<deployment>[^/]+))?"
    r"(?P<route>/chat/completions|/responses)?)$"
)
_NATIONAL_SCOPES = {
    ".azure.us": "https://cognitiveservices.azure.us/.default",
    ".azure.cn": "https://cognitiveservices.azure.cn/.default",
}


class _Address(Struct, frozen=True):
    """What an address from the portal says."""

    root: SplitResult
    wire: WireName | None
    deployment: str | None
    is_dated: bool
    """It names one of the API versions from before v1, whose routes differ."""


def _parse_address(address: str) -> _Address:
    base = split_address(address)
    found = re.search(_API_PATH, base.path)
    assert found  # every part is optional
    wire: WireName | None = None
    if found["anthropic"]:
        wire = "anthropic"
    elif found["route"] == "/responses":
        wire = "openai-responses"
    elif found["route"] or found["deployment"] or found["inference"]:
        wire = "openai"
    pairs = base.query.split("&")
    dates = [pair for pair in pairs if re.match(r"api-version=\d{4}-", pair)]
    is_dated = bool(dates and found["openai"] and not found["v1"])
    query = "&".join(pair for pair in pairs if is_dated or pair not in dates)
    root = base._replace(path=base.path[: found.start()], query=query)
    return _Address(root, wire, unquote(found["deployment"] or "") or None, is_dated)


class AzureAuthenticator(CloudAuthenticator):
    """Sends requests to a resource's v1 API, or to the dated one that its address names."""

    cloud = "azure"
    example_model = "DEPLOYMENT"
    sign_in_advice = "Run `az login`, or set a key in AZURE_OPENAI_API_KEY."
    key_header_names = ("authorization", "api-key", "x-api-key")

    def __init__(self, endpoint: ProviderEndpoint) -> None:
        super().__init__(endpoint)
        _require_address(endpoint.provider)
        self._api = _parse_address(endpoint.provider.base_url)
        self.address = self._api.root.geturl()
        self._given_token = first_variable("AZURE_OPENAI_AD_TOKEN") if self._uses_library else None
        if self._given_token:
            ProviderEndpoint(
                endpoint.provider, self._given_token, "AZURE_OPENAI_AD_TOKEN"
            ).require_key()
            register_secret(self._given_token)
            self._uses_library = False

    @classmethod
    def default_model(cls, provider: ProviderDefinition) -> str | None:
        """The definition's default, or else the deployment that the address names."""
        _require_address(provider)
        return super().default_model(provider) or _parse_address(provider.base_url).deployment

    @classmethod
    def definition_for(cls, provider: ProviderDefinition, model: str) -> ProviderDefinition:
        """Return `provider` with the wire that its address names, if that names one."""
        if not model.strip("."):  # it would be resolved as a step in the path
            raise ConfigError(f"`{model}` is not the name of a deployment.")
        return replace(provider, adapter=_parse_address(provider.base_url).wire or provider.adapter)

    async def sign_in(self) -> str | None:
        """Return an Entra ID token, unless a key takes its place."""
        if not self._uses_library:
            return self._given_token
        return (await self._source.current(self._scope())).token

    async def _convert(self, request: HttpRequest, key: str | None) -> HttpRequest:
        headers = with_bearer(request.headers, await self.sign_in())
        key_headers = ["api-key"]
        if request.route.endswith("/messages"):
            api, key_headers = "/anthropic", ["x-api-key", "api-key"]
        elif not self._api.is_dated:
            api = "/openai/v1"
        elif request.route in ("/chat/completions", "/embeddings"):
            api = f"/openai/deployments/{quote(body_fields(request)['model'], safe='')}"
        else:
            api = "/openai"
        given = {name.lower() for name in headers}
        keyed = {name: key for name in key_headers if key and name not in given}
        url = with_route(self._api.root, api + request.route.removeprefix("^"))
        return replace(request, url=url, headers=headers | keyed)

    def _scope(self) -> str:
        host = self._api.root.hostname or ""
        for domain, scope in _NATIONAL_SCOPES.items():
            if host.endswith(domain):
                return scope
        if host.endswith(".services.ai.azure.com") or self.endpoint.provider.adapter == "anthropic":
            return "https://ai.azure.com/.default"
        return "https://cognitiveservices.azure.com/.default"


def _require_address(provider: ProviderDefinition) -> None:
    if RESOURCE in provider.base_url:
        raise ConfigError(
            "Azure needs your resource's address, such as https://NAME.openai.azure.com. "
            "Set AZURE_OPENAI_ENDPOINT, or pass: --base-url URL"
        )
