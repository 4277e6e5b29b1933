"""`soba doctor --live`: spend a few stated tokens to find out what works with the model."""

import asyncio
import sys
from collections.abc import Iterable
from contextlib import aclosing
from typing import Any, TextIO

import msgspec

from soba.cli.doctor_live_model import ModelChecks
from soba.cli.doctor_live_plan import plan_requests
from soba.cli.doctor_live_report import (
    Check,
    LiveReport,
    Plan,
    Spending,
    every_check,
    format_findings,
    format_plan,
    format_spending,
)
from soba.cli.output import print_json
from soba.config.credentials import known_secrets
from soba.config.loader import Config
from soba.config.runtime_registry import runtime_entries
from soba.core.errors import SobaError
from soba.core.events import Event, Notice
from soba.core.text import strip_control_characters
from soba.routing.resolve import ResolvedRuntime, resolve_runtime
from soba.runtimes.factory import open_runtime
from soba.runtimes.model_runtime import ModelRuntime


class LiveDoctor:
    """Tries the configured runtime, and prints the plan first and the findings last."""

    def __init__(self, config: Config, *, as_json: bool) -> None:
        self._config = config
        self._as_json = as_json
        self._secrets = known_secrets(config)
        self._notes = list(config.warnings)

    def run(self) -> int:
        """Return the exit code, which is 1 if something that Soba needs does not work."""
        try:
            report = asyncio.run(self._build_report())
        except SobaError as error:
            error.args = (self._secrets.scrub(str(error)),)
            raise
        if self._as_json:
            print_json(self._masked(msgspec.to_builtins(report)), indent=2)
        else:
            self._print(format_findings(report), sys.stdout)
        return 0 if report.ok else 1

    async def _build_report(self) -> LiveReport:
        resolved = await resolve_runtime(self._config)
        why_missing = "Not tried."
        if resolved.id in runtime_entries(self._config.settings):
            from soba.cli.doctor_live_agent import try_agent

            plan, found, spent = await try_agent(self._config, resolved, self._announce, self._note)
            if found[0].status == "passed":
                why_missing = "Not tried, as that is between the agent and its provider."
        else:
            plan, found, spent = await self._try_model(resolved)
        ok = not any(check.is_blocking for check in found)
        notes = list(dict.fromkeys(self._notes))
        return LiveReport(ok, plan, every_check(found, why_missing), notes, spent)

    async def _try_model(self, resolved: ResolvedRuntime) -> tuple[Plan, list[Check], Spending]:
        runtime = await open_runtime(resolved, self._config, self._note)
        assert isinstance(runtime, ModelRuntime)
        async with aclosing(runtime):
            await runtime.client(self._note)  # this starts an embedded model
            plan = plan_requests(self._config, runtime)
            self._announce(plan.statement)
            checks = ModelChecks(self._config, runtime, plan, self._note)
            try:
                await checks.run()
            except asyncio.CancelledError:
                self._print([format_spending(checks.client.spent)], sys.stderr)
                raise
            return plan.statement, checks.found, checks.client.spent

    def _announce(self, plan: Plan) -> None:
        self._print(format_plan(plan), sys.stderr if self._as_json else sys.stdout)

    def _note(self, event: Event) -> None:
        if not isinstance(event, Notice):
            return
        if event.code != "progress":
            self._notes.append(event.message)
        elif not event.done:  # only the start of each long step, such as a download
            self._print([event.message], sys.stderr)

    def _print(self, lines: Iterable[str], file: TextIO) -> None:
        print(self._masked(strip_control_characters("\n".join(lines))), file=file, flush=True)

    def _masked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._masked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._masked(item) for item in value]
        return self._secrets.scrub(value) if isinstance(value, str) else value
