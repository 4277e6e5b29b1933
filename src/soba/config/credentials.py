"""Saved API keys, and the collection of every secret that must be masked in output."""

import re
from collections.abc import Iterable
from itertools import pairwise

from msgspec import Struct

from soba.config.anthropic_gateway import TOKEN_VARIABLE, gateway_url
from soba.config.files import edit_json_file, read_json_object
from soba.config.home import HomePaths
from soba.config.loader import Config
from soba.config.preset_use import masked_preset_variables, withheld_preset_variables
from soba.config.provider_headers import header_secrets, header_variables
from soba.config.providers import (
    AUTOMATIC_VENDORS,
    OLLAMA_KEY_VARIABLE,
    VENDORS,
    all_providers,
    env_value,
)
from soba.config.settings import ProviderDefinition, Settings
from soba.config.validation import convert_or_raise
from soba.core.errors import ConfigError
from soba.core.secrets import Secrets

VERSION = 1

SERVICES = {"tavily": "TAVILY_API_KEY"}
"""The services that take an API key but are not model providers, with each key's variable."""

AGENT_KEY_VARIABLES = (
    *("ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_OAUTH_REFRESH_TOKEN"),
    *("ANTHROPIC_FOUNDRY_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "AZURE_OPENAI_API_KEY"),
    *("CODEX_API_KEY", "CODEX_ACCESS_TOKEN"),
)
"""The variables in which Claude Code and Codex take a key, besides those of `key_variables`."""

SHARED_KEY_VARIABLES = {"anthropic": TOKEN_VARIABLE, "gemini": "GOOGLE_API_KEY"}
"""By built-in provider, a variable that users also set for other programs.

It is that provider's key only once the provider is selected and has no other.
"""

_SECRET_NAME = r"(?i)key|token|secret|password|authorization|cookie"
_SECRET_FLAG = r"--(key|[\w-]*(api.?key|token|secret|password))"
_SECRET_QUERY = r"(?i)auth|sig|code|pass|credential"
_PATH_NAME = r"(?i)[-_](path|file|dir)$"
# A query value of this length is treated as a key, whatever its parameter is called.
_MIN_UNNAMED_KEY_LENGTH = 16


class _CredentialsFile(Struct):
    version: int = VERSION
    keys: dict[str, str] = {}


def saved_keys(home: HomePaths) -> dict[str, str]:
    """Read the keys that `soba login` saved, by provider or service id."""
    path = home.credentials_file
    content = read_json_object(path) or {}
    if content.get("version", VERSION) != VERSION:
        raise ConfigError(f"{path} was written by a newer Soba. Update Soba.")
    return convert_or_raise(content, _CredentialsFile, str(path)).keys


def set_up_provider_ids(config: Config) -> set[str]:
    """The providers for which the user has saved a key, or written an addition."""
    return {*saved_keys(config.home), *(one.id for one in config.provider_additions)}


def save_key(home: HomePaths, name: str, key: str | None) -> bool:
    """Save `key` for `name`, or delete the saved key if it is None.

    Returns whether a key was already saved under that name.
    """
    with edit_json_file(home.credentials_file) as content:
        keys = saved_keys(home)
        had_one = keys.pop(name, None) is not None
        content |= {"version": VERSION, "keys": keys | ({name: key} if key else {})}
    return had_one


def key_variables(config: Config) -> frozenset[str]:
    """The names of the variables that hold a provider's or a service's key, or fill a header."""
    in_headers = (name for one in _own_providers(config) for name in header_variables(one))
    shared = {*in_headers, *_shared_variable_in_use(config)} - {*AGENT_KEY_VARIABLES}
    # An agent must keep its own set-up. Commands still lose any of it whose value is a secret.
    return _dedicated_key_variables(config) | {n for n in shared if not n.startswith("ANTHROPIC_")}


def _own_providers(config: Config) -> list[ProviderDefinition]:
    """Every definition that the user has written, including those for other folders."""
    own = (one for settings in _all_settings(config) for one in settings.registry.custom_providers)
    return [*own, *config.provider_additions]


def _shared_variable_in_use(config: Config) -> list[str]:
    """The one of `SHARED_KEY_VARIABLES` that the selected provider falls back to, if any."""
    settings, selected = config.settings, config.settings.provider or ""
    if not env_value(name := SHARED_KEY_VARIABLES.get(selected, "")):
        return []
    is_replaced = any(one.id == selected for one in settings.registry.custom_providers)
    other_key = settings.api_key or env_value(VENDORS[selected].api_key_env)
    return [] if is_replaced or other_key or selected in saved_keys(config.home) else [name]


def _dedicated_key_variables(config: Config) -> frozenset[str]:
    providers = [*AUTOMATIC_VENDORS.values(), *_own_providers(config)]
    names = [provider.api_key_env for provider in providers]
    names += withheld_preset_variables(config.settings, set_up_provider_ids(config))
    return frozenset(
        filter(
            None, ["SOBA_API_KEY", "SOBA_HUB_KEY", OLLAMA_KEY_VARIABLE, *SERVICES.values(), *names]
        )
    )


def known_secrets(config: Config) -> Secrets:
    """Collect the secrets in the settings, saved keys, environment, URLs, headers and servers."""
    found = [
        *config.given_keys,
        *saved_keys(config.home).values(),
        *map(env_value, masked_preset_variables(config.settings, set_up_provider_ids(config))),
        *map(env_value, [*_dedicated_key_variables(config), *_shared_variable_in_use(config)]),
        *(secret for provider in _own_providers(config) for secret in header_secrets(provider)),
        *_secrets_in_url(gateway_url() or ""),
        *(key for settings in _all_settings(config) for key in _secrets_in_settings(settings)),
    ]
    return Secrets(key.strip() for key in found if key)


def _all_settings(config: Config) -> tuple[Settings, ...]:
    """The settings in effect, and those for other folders, whose keys are as secret here."""
    return config.settings, *config.unmerged_settings


def _secrets_in_settings(settings: Settings) -> list[str | None]:
    providers = all_providers(settings.registry).values()
    addresses = [settings.base_url, *(provider.base_url for provider in providers)]
    found = [
        settings.api_key,
        *(part for address in filter(None, addresses) for part in _secrets_in_url(address)),
    ]
    for server in settings.mcp_servers.values():
        found += _secrets_of_program(server.args, [*server.env.items(), *server.headers.items()])
        found += _secrets_in_url(server.url or "")
    for agent in settings.acp_agents.values():
        found += _secrets_of_program(agent.args, agent.env.items())
    return found


def _secrets_of_program(args: Iterable[str], named: Iterable[tuple[str, str]]) -> list[str | None]:
    """The secrets among a program's arguments, and among its variables or headers."""
    found: list[str | None] = []
    words = [part for word in args for part in word.split("=", 1)]
    flags = (pair for pair in pairwise(words) if re.fullmatch(_SECRET_FLAG, pair[0]))
    for name, value in (*named, *flags):
        if _is_secret_name(name):
            references = re.findall(r"\$\{(?:env:)?(\w+)", value)
            found += map(env_value, references) if references else [value.rpartition(" ")[2]]
    return found


def _secrets_in_url(address: str) -> list[str]:
    """The password of a URL, and the query values in which a gateway may put its key."""
    authority, _, query = address.partition("://")[2].partition("?")
    password = authority.rpartition("@")[0].rpartition(":")[2]
    pairs = (pair.partition("=") for pair in query.split("&"))
    return [password, *(value for name, _, value in pairs if _may_be_key(name, value))]


def _is_secret_name(name: str) -> bool:
    """Whether a variable, header or flag name suggests a secret, and not the path to one."""
    return bool(re.search(_SECRET_NAME, name)) and not re.search(_PATH_NAME, name)


def _may_be_key(name: str, value: str) -> bool:
    """Whether a URL query parameter looks like a key.

    The test is narrow, as an ordinary word mistaken for a key would be masked in every file that
    the model reads.
    """
    long = len(value) >= _MIN_UNNAMED_KEY_LENGTH and "version" not in name
    return long or _is_secret_name(name) or bool(re.search(_SECRET_QUERY, name))
