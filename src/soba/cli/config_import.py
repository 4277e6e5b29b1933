"""`soba config import`: show what would be copied from Claude Code and Codex, ask, and copy it."""

import asyncio
import sys

from soba.cli.style import AnsiStyle
from soba.cli.terminal_prompts import confirm, terminal_approver
from soba.config.loader import Config
from soba.config_import.apply import apply_plan
from soba.config_import.plan import find_setup, plan_import
from soba.config_import.preview import preview_lines
from soba.core.errors import ConfigError


def run_import(config: Config, *, dry_run: bool, yes: bool) -> None:
    """Print the plan, and carry it out if the user agrees. Raises ConfigError or StorageError."""
    findings = find_setup(config)
    plan, style = plan_import(findings), AnsiStyle(sys.stdout)
    for text, colour in preview_lines(plan, config):
        print(style(text, colour))
    if not plan.changes:
        print("There is nothing to import.")
        return
    print(f"In all: {plan.summary()}.", flush=True)
    if dry_run:
        print("This was a dry run, so nothing was changed.")
        return
    if not yes:
        # Nobody can agree to a list that went to a file.
        if not (sys.stdout.isatty() and terminal_approver(style)):
            raise ConfigError(
                "Nothing was changed, as there is no terminal to ask at. "
                "To accept this list, run: soba config import --yes"
            )
        if not asyncio.run(confirm("Import this?")):
            print("Nothing was changed.")
            return
    apply_plan(plan, findings)
    print("Imported. It takes effect in new sessions.")
