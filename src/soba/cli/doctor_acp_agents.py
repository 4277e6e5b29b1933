"""The part of `soba doctor` about the agents in `acpAgents`, and what Soba cannot hold them to."""

import os
import shutil

import msgspec

from soba.config.runtime_registry import ACP_PRESETS
from soba.config.settings import Settings

_PRESET_GAP = "Its commands have no sandbox, so they ask first."
_USERS_OWN_GAP = (
    "Soba checks only the calls that it asks about. It has no sandbox, and it may load a "
    "repository's configuration."
)


class AcpAgentReport(msgspec.Struct):
    """One configured agent."""

    id: str
    cost_class: str
    path: str | None
    """Where its program is, or None if it was not found."""
    gap: str


def find_acp_agents(settings: Settings) -> list[AcpAgentReport]:
    """List the configured agents. None is started."""
    reports = []
    for name, agent in settings.acp_agents.items():
        path = shutil.which(os.path.expanduser(agent.command or ACP_PRESETS[name].command))
        gap = _PRESET_GAP if name in ACP_PRESETS else _USERS_OWN_GAP
        reports.append(AcpAgentReport(name, agent.cost_class, path, gap))
    return reports


def format_acp_agents(reports: list[AcpAgentReport]) -> list[str]:
    """The report's lines, or none if there is no agent."""
    lines = ["", "ACP agents (`soba-worker --status` tries each):"] if reports else []
    for one in reports:
        lines += [f"  {one.id} ({one.cost_class}): {one.path or 'not found'}", f"    {one.gap}"]
    return lines
