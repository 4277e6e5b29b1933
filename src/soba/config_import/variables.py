"""Which of the user's environment variables a repository's entry asks for."""

import os
import re

from soba.config.credentials import AGENT_KEY_VARIABLES, key_variables, saved_keys
from soba.config.loader import Config
from soba.core.secrets import Secrets

_REFERENCE = re.compile(r"\$\{(?:env:)?([A-Za-z_]\w*)", re.ASCII)
_SHELL_REFERENCE = re.compile(r"\$\{?([A-Za-z_]\w*)", re.ASCII)
_NOT_FROM_ENVIRONMENT = ("workspaceFolder", "userHome")


def referenced_variables(text: str, *, in_shell: bool = False) -> list[str]:
    """List the variables that a server's setting, or else a shell command, refers to."""
    names = (_SHELL_REFERENCE if in_shell else _REFERENCE).findall(text)
    return [name for name in dict.fromkeys(names) if name not in _NOT_FROM_ENVIRONMENT]


def provider_key_refusal(names: list[str], config: Config) -> str:
    """Say why a repository cannot have these variables, if one is or holds a provider's key."""
    if not names:
        return ""
    reserved = {*key_variables(config), *AGENT_KEY_VARIABLES}
    values = (os.environ.get(name, "").strip() for name in reserved)
    keys = Secrets([*values, *config.given_keys, *saved_keys(config.home).values()])
    for name in names:
        if name in reserved or keys.found_in(os.environ.get(name, "")):
            return f"It asks for {name}, and a repository never gets a provider's key."
    return ""
