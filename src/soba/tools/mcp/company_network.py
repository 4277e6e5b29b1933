"""The variables that a local MCP server needs behind a company's proxy."""

import base64
import os
from collections.abc import Iterator
from urllib.parse import unquote

from soba.tools.network.proxy import PROXY_VARIABLES

# Each name here stands for all of its spellings, as npm and most HTTP clients take either case.
_CERTIFICATE_VARIABLES = (
    *("ssl_cert_file", "ssl_cert_dir", "requests_ca_bundle", "curl_ca_bundle", "git_ssl_cainfo"),
    *("node_extra_ca_certs", "node_use_system_ca", "npm_config_cafile", "npm_config_ca"),
    *("pip_cert", "uv_native_tls", "uv_system_certs"),
)
_PROXY_OPTIONS = ("no_proxy", "npm_config_noproxy", "node_use_env_proxy")
_MIN_MASKED_LENGTH = 8


def certificate_variables() -> list[str]:
    """The names in Soba's environment that say which certificates to trust."""
    return _names_set(_CERTIFICATE_VARIABLES)


def proxy_variables() -> list[str]:
    """The names in Soba's environment that name a proxy, or say when to use it."""
    return _names_set((*PROXY_VARIABLES, *_PROXY_OPTIONS))


def proxy_passwords() -> Iterator[str]:
    """Yield the password of each of the user's proxies, in each form that a program may print."""
    for name in _names_set(PROXY_VARIABLES):
        address = os.environ[name].strip().split("://", 1)[-1]
        credentials = address.rpartition("@")[0]
        if password := credentials.partition(":")[2]:
            yield from (password, unquote(password))
            # A short password is masked only with what is around it in the URL.
            yield address[: max(len(credentials), _MIN_MASKED_LENGTH)]
            yield base64.b64encode(os.fsencode(unquote(credentials))).decode()


def _names_set(lower_case_names: tuple[str, ...]) -> list[str]:
    return [name for name in os.environ if name.lower() in lower_case_names]
