"""Validating the agents in `acpAgents`, and filling in the variables of their `env`."""

import re
from collections.abc import Mapping

from soba.config.provider_headers import VARIABLE_REFERENCE
from soba.config.providers import AD_HOC, built_in_providers, env_value
from soba.config.runtime_registry import ACP_PRESETS, RUNTIMES
from soba.config.settings import AcpAgentSettings, Settings
from soba.core.errors import ConfigError


def validate_agents(agents: Mapping[str, AcpAgentSettings], place: str) -> None:
    """Raise a ConfigError that starts with `place` for an agent that could not be started."""
    taken = {name.lower() for name in (*RUNTIMES, *built_in_providers(), AD_HOC, "auto")}
    for name, agent in agents.items():
        if problem := _find_problem(name, agent, taken):
            raise ConfigError(f"{place}: `acpAgents.{name}` {problem}")


def require_distinct_ids(settings: Settings) -> None:
    """Raise ConfigError if an agent has the id of one of the user's providers, in any layer."""
    providers = {provider.id.lower() for provider in settings.registry.custom_providers}
    for name in settings.acp_agents:
        if name.lower() in providers:
            raise ConfigError(f"`acpAgents.{name}` has the id of your provider. Rename one.")


def expand_env(agent: AcpAgentSettings) -> dict[str, str]:
    """An agent's `env` with each `${NAME}` filled in. Raises ConfigError for an unset variable."""

    def value_of(reference: re.Match[str]) -> str:
        variable, default = reference.groups()
        if (value := env_value(variable) or default) is None:
            raise ConfigError(f"Its `env` needs the variable {variable}, which is not set.")
        return str(value)

    return {name: re.sub(VARIABLE_REFERENCE, value_of, text) for name, text in agent.env.items()}


def _find_problem(name: str, agent: AcpAgentSettings, taken: set[str]) -> str | None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
        return "must have an id of letters, digits, _ and -."
    if name.lower() in taken:
        hint = " Gemini CLI's is `gemini-cli`." if name.lower() == "gemini" else ""
        return f"has the id of one of Soba's runtimes or providers. Choose another.{hint}"
    if not agent.command:
        presets = " and ".join(ACP_PRESETS)
        return None if name in ACP_PRESETS else f"needs a `command`. Only {presets} have presets."
    if "/" in agent.command and not agent.command.startswith(("/", "~")):
        return "must have a `command` that is a program's name, or an absolute path."
    return None
