"""The part of `soba doctor` that lists the private files, and what cannot keep them private."""

import os

import msgspec

from soba.config.loader import Config
from soba.core.errors import ConfigError, ToolError
from soba.policy import private_file_gaps
from soba.policy.modes import LEVELS
from soba.sandbox.guarded_paths import private_files_for
from soba.sandbox.profile import require_mountable

_MAX_SHOWN = 10


class PrivateFilesReport(msgspec.Struct):
    """The setting `denyPaths`, the paths that it covers now, and where it is not enforced."""

    patterns: tuple[str, ...]
    paths: list[str] = []
    problem: str = ""
    """Why no session or no command can run with these patterns."""
    gaps: list[str] = []


def check_private_files(config: Config, backend: str) -> PrivateFilesReport:
    """Build the report for a workspace and the name of its sandbox back end."""
    settings = config.settings
    report = PrivateFilesReport(settings.deny_paths)
    try:
        if not (private_files := private_files_for(config)):
            return report
        paths = private_files.find().paths
        report.paths = [
            os.fsencode(path.removeprefix(f"{config.workspace}/")).decode(errors="replace")
            for path in paths
        ]
        require_mountable(paths)
    except (ConfigError, ToolError) as error:
        report.problem = str(error)
    report.gaps = private_file_gaps.session_gaps(settings, LEVELS[settings.permissions], "")
    if backend in private_file_gaps.BACKEND_GAPS:
        report.gaps.append(private_file_gaps.BACKEND_GAPS[backend])
    if backend != "none":
        report.gaps += [private_file_gaps.ESCALATION_GAP, private_file_gaps.RUNNING_COMMAND_GAP]
    report.gaps += private_file_gaps.RUNTIME_GAPS.values()
    report.gaps += map(private_file_gaps.acp_agent_gap, settings.acp_agents)
    report.gaps.append("Git's history still shows the ones that are tracked.")
    return report


def format_private_files(report: PrivateFilesReport) -> list[str]:
    """Format the report as lines that start with a blank one. There are none without patterns."""
    if not report.patterns:
        return []
    shown = ", ".join(report.paths[:_MAX_SHOWN]) or "nothing"
    if len(report.paths) > _MAX_SHOWN:
        shown += f" and {len(report.paths) - _MAX_SHOWN} more"
    return [
        "",
        f"Private files (denyPaths): {', '.join(report.patterns)}",
        f"  {report.problem or f'Hidden now: {shown}'}",
        *(f"    - {gap}" for gap in report.gaps),
    ]
