"""The runtimes that have an id of their own, such as Claude Code and Codex.

Every other runtime is a provider under Soba's loop, and goes by the provider's id. The registry
holds only names, so that looking at it imports no runtime.
"""

from msgspec import Struct

from soba.core.errors import ConfigError


class RuntimeEntry(Struct, frozen=True, kw_only=True):
    """One runtime in the registry."""

    id: str
    name: str
    factory: str
    """Where its `RuntimeFactory` is, as `module:attribute`."""
    reports_cost: bool = False
    """It reports what each request cost. Otherwise that is known only for a model with a price."""
    sandboxes_commands: bool = False
    """It can run a command in a sandbox. Otherwise a run from a hub gets no shell on it."""
    grant_warning: str = "It has its own tools, which Soba may not be able to confine."
    """What a machine's owner is told before granting it to an app."""


RUNTIMES: dict[str, RuntimeEntry] = {}
"""The entries by id. Add to it with `register_runtime`."""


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
