"""Finding the errors that a change to files introduced."""

import asyncio
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from soba.config.settings import Settings
from soba.core.events import Emit
from soba.policy.permissions import Permissions
from soba.tools.diagnostics.change import FileChange, Problem
from soba.tools.shell import BashTool

if TYPE_CHECKING:
    from soba.tools.diagnostics.server import LanguageServer, ServerCheck

TIME_LIMIT_SECONDS = 1.9
"""How long the checks may delay a change, before and after it together."""

_SYNTAX_SHARE = 0.25
"""The part of the time limit after which no further file is parsed."""


class Baseline(Struct, frozen=True):
    """What was found out before a change was written."""

    syntax_errors: dict[Path, Problem]
    checks: "list[ServerCheck]"
    seconds_left: float


class Diagnostics:
    """Compares the errors in a session's files before and after each change."""

    def __init__(
        self, permissions: Permissions, settings: Settings, shell: BashTool, notify: Emit
    ) -> None:
        self._permissions = permissions
        self._configured = settings.language_servers
        self._shell = shell
        self._notify = notify

    @cached_property
    def _servers(self) -> "list[LanguageServer]":
        if not self._configured:
            return []
        from soba.tools.diagnostics.process import ServerLauncher
        from soba.tools.diagnostics.server import LanguageServer

        launcher = ServerLauncher(self._permissions, self._shell.command_environment)
        return [
            LanguageServer(name, settings, launcher, self._permissions.workspace, self._notify)
            for name, settings in self._configured.items()
        ]

    async def before_change(self, changes: Sequence[FileChange]) -> Baseline:
        """Note the errors that exist before approved `changes` are written."""
        deadline = (started := time.monotonic()) + TIME_LIMIT_SECONDS
        from soba.tools.diagnostics.syntax import new_syntax_error

        syntax_errors = {}
        for change in changes:
            in_time = time.monotonic() - started < TIME_LIMIT_SECONDS * _SYNTAX_SHARE
            if in_time and (problem := new_syntax_error(change)):
                syntax_errors[change.target] = problem
        checks = []
        if servers := self._servers:
            seconds = deadline - time.monotonic()
            begun = await asyncio.gather(*(server.begin(changes, seconds) for server in servers))
            checks = [check for check in begun if check]
        return Baseline(syntax_errors, checks, deadline - time.monotonic())

    async def after_change(self, baseline: Baseline) -> str:
        """Describe the errors that the written changes introduced, and what was not checked.

        It is empty if there is nothing to say.
        """
        if not (baseline.checks or baseline.syntax_errors):
            return ""
        from soba.tools.diagnostics.report import format_report

        outcomes = await asyncio.gather(
            *(check.server.finish(check, baseline.seconds_left) for check in baseline.checks)
        )
        found: dict[Path, list[Problem]] = {}
        for outcome in outcomes:
            for path, problems in outcome.problems.items():
                found.setdefault(path, []).extend(problems)
        for path, problem in baseline.syntax_errors.items():
            found.setdefault(path, [problem])  # a server that answered knows the language better
        display = self._permissions.workspace.display
        return format_report(
            {display(path): problems for path, problems in found.items()},
            [note for outcome in outcomes for note in outcome.notes],
        )

    async def aclose(self) -> None:
        """Stop the language servers."""
        if "_servers" in vars(self):
            await asyncio.gather(*(server.aclose() for server in self._servers))
