"""The part of `soba doctor` on instruction files, skills, commands and what is not imported."""

import tempfile
from contextlib import suppress
from pathlib import Path

from soba.config.loader import Config
from soba.core.errors import ConfigError
from soba.core.formatting import one_line
from soba.core.setup_files import SetupFile
from soba.sandbox.guarded_paths import guarded_workspace
from soba.session.instructions import list_instruction_files
from soba.session.prompt_commands import skill_and_command_files
from soba.session.setup_report import SetupReport, report_setup
from soba.session.skills import user_skill_folders
from soba.session.subagents.discovery import find_subagents
from soba.system.files import resolve_path


def check_setup(config: Config) -> SetupReport:
    """Find what a new session would load, if its model has a large window."""
    files: list[SetupFile] = []
    folders = user_skill_folders(config.home)
    # If `denyPaths` covers the workspace, the part on private files says so.
    with suppress(ConfigError), tempfile.TemporaryDirectory(prefix="soba-") as temp:
        workspace = guarded_workspace(
            config, resolve_path(Path(temp)), (), folders.values(), confined=False
        )
        files += list_instruction_files(config, workspace)
        files += skill_and_command_files(config.home, workspace, folders)
        files += find_subagents(config.home, workspace).files
    return report_setup(config, files)


def format_setup(report: SetupReport) -> list[str]:
    """The lines of the report."""
    summary = report.summary(with_rows=True)
    rows = [one_line(f"{path}: {about}", 500) for path, about in report.file_rows()]
    return [f"Set-up. {summary}" if summary else "Set-up: none", *(f"  {row}" for row in rows)]
