"""Where `denyPaths` is not enforced, in sentences for `soba doctor` and a session's warnings."""

from soba.config.runtime_registry import ACP_PRESETS
from soba.config.settings import Settings
from soba.policy.modes import PermissionLevel

FULL_MODE_GAP = (
    "In full mode commands have no sandbox, so they can read and change private files. "
    "Only the file tools refuse them."
)
ESCALATION_GAP = "A command that you let out of the sandbox can read and change private files."
RUNNING_COMMAND_GAP = (
    "A private file that appears while a command or a job runs is open to that one, and such a job "
    "gets no more input. One that is replaced is open too, but Soba then stops a job."
)
RUNTIME_GAPS = {
    "claude-code": (
        "Claude Code runs commands with no sandbox, so those that you allow can read and change "
        "private files. Its file tools refuse them."
    ),
    "codex": (
        "Codex's sandbox hides the private files that exist when a run starts. One that appears or "
        "is replaced later is open to that run's commands."
    ),
}
BACKEND_GAPS = {
    "landlock": (
        "Landlock hides a private file only by closing the folders above it: commands cannot "
        "create, remove or rename anything directly in those, and can still list its name and "
        "change its mode. Install bubblewrap to avoid this."
    ),
    "seatbelt": "Seatbelt's rules for private files are untested.",
    "none": "There is no sandbox, so commands that you allow can read and change private files.",
}


def acp_agent_gap(agent_id: str) -> str:
    """The gap under one of the agents in `acpAgents`."""
    if preset := ACP_PRESETS.get(agent_id):
        return (
            f"{preset.name} runs commands with no sandbox, so those that you allow can read and "
            "change private files. Its file tools refuse them."
        )
    return f"{agent_id} can read and change private files in any call that it does not ask about."


def session_gaps(settings: Settings, level: PermissionLevel, runtime: str) -> list[str]:
    """List the gaps that come from a run's mode, its runtime and the MCP servers."""
    gaps = []
    if not level.restricted:
        gaps.append(FULL_MODE_GAP)
    elif runtime in RUNTIME_GAPS:
        gaps.append(RUNTIME_GAPS[runtime])
    elif runtime in settings.acp_agents:
        gaps.append(acp_agent_gap(runtime))
    if names := ", ".join(
        name
        for name, entry in settings.mcp_servers.items()
        if not (entry.disabled or (entry.sandbox and entry.command))
    ):
        gaps.append(f"MCP servers ({names}) have no sandbox, so they may reach private files.")
    return gaps
