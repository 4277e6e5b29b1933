"""The runtimes that have an id of their own, such as Claude Code and Codex.

Every other runtime is a provider under Soba's loop, and goes by the provider's id. The registry
holds only names, so that looking at it imports no runtime. The agents in a user's `acpAgents`
belong to one configuration, so `runtime_entries` adds them.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from soba.config.settings import Settings
from soba.core.errors import ConfigError


class RuntimeEntry(Struct, frozen=True, kw_only=True):
    """One runtime in the registry."""

    id: str
    name: str
    factory: str
    """Where its `RuntimeFactory` is, as `module:attribute`."""
    reports_cost: bool = False
    """It reports what each request cost. Otherwise that is known only for a model with a price."""
    can_limit_cost: bool = True
    """It can be stopped between requests. Otherwise it cannot be metered under a limit."""
    sandboxes_commands: bool = False
    """It can run a command in a sandbox. Otherwise a run from a hub gets no shell on it."""
    grant_warning: str = "It has its own tools, which Soba may not be able to confine."
    """What a machine's owner is told before granting it to an app."""
    missing_features: tuple[str, ...] = ()
    """Those of `RUN_FEATURES` that it cannot be held to."""


RUNTIMES: dict[str, RuntimeEntry] = {}
"""The entries by id. Add to it with `register_runtime`."""


class AcpPreset(Struct, frozen=True):
    """An ACP agent that Soba knows how to set up, and so needs no `command` in `acpAgents`."""

    name: str
    command: str


ACP_PRESETS = {
    "opencode": AcpPreset("opencode", "opencode"),
    "gemini-cli": AcpPreset("Gemini CLI", "gemini"),
}


def runtime_entries(settings: Settings) -> Mapping[str, RuntimeEntry]:
    """The registered runtimes by id, followed by the agents in `acpAgents`."""
    return RUNTIMES | {name: _acp_entry(name) for name in settings.acp_agents}


def agent_ids(*written: Mapping[str, Any]) -> set[str]:
    """The ids of `runtime_entries`, for settings as they are written in files or layers."""
    sections = (values.get("acpAgents") for values in written)
    return {*RUNTIMES, *(name for one in sections if isinstance(one, dict) for name in one)}


def _acp_entry(agent_id: str) -> RuntimeEntry:
    name = ACP_PRESETS[agent_id].name if agent_id in ACP_PRESETS else None
    warning = (
        f"{name} can read only the folder, and gets no shell. It uses your sign-in and your "
        "settings for it, so the app can see the instructions that you have given it."
        if name
        else f"Soba CANNOT CONFINE {agent_id}. Whatever it does without asking, it does as you: "
        "it may read and change ANY OF YOUR FILES, and run commands, for the app."
    )
    return RuntimeEntry(
        id=agent_id,
        name=name or agent_id,
        factory="soba.runtimes.agents.acp:FACTORY",
        can_limit_cost=False,
        grant_warning=warning,
        missing_features=("system",) if name else ("system", "builtin_tools", "max_turns"),
    )


def how_to_add(runtime_id: str) -> str:
    """For the id of a preset that is not in `acpAgents`, a sentence on adding it. Otherwise ""."""
    command = f"soba config set acpAgents.{runtime_id} '{{}}'"
    return f" To add it, run: {command}" if runtime_id in ACP_PRESETS else ""


def register_runtime(entry: RuntimeEntry) -> None:
    """Make a runtime available to `--runtime`, detection, matching and grants."""
    if entry.id in RUNTIMES:
        raise ConfigError(f"There is a runtime `{entry.id}` already.")
    RUNTIMES[entry.id] = entry


register_runtime(
    RuntimeEntry(
        id="claude-code",
        name="Claude Code",
        factory="soba.runtimes.agents.claude_code:FACTORY",
        reports_cost=True,
        grant_warning="Claude Code can read only the folder, and gets no shell. "
        "It uses your sign-in.",
    )
)
register_runtime(
    RuntimeEntry(
        id="codex",
        name="Codex",
        factory="soba.runtimes.agents.codex:FACTORY",
        sandboxes_commands=True,
        grant_warning="Codex runs commands in its own sandbox, in which they can READ MOST OF "
        "YOUR FILES, and the app sees all that they read. It uses your sign-in.",
    )
)
