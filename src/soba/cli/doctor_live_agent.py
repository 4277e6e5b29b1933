"""The one run with which `soba doctor --live` tries Claude Code or Codex."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from soba.cli import doctor_live_prompts as prompts
from soba.cli.doctor_live_exchange import check_colours
from soba.cli.doctor_live_report import Check, CheckStatus, Plan, Spending
from soba.config.credentials import known_secrets
from soba.config.loader import Config
from soba.config.settings import Settings
from soba.core.events import Emit, Event, RetryNotice, TextDelta, ToolStarted
from soba.core.formatting import plural
from soba.core.offers import METERED, RuntimeChoice
from soba.core.results import Result
from soba.routing.resolve import ResolvedRuntime
from soba.session.local import open_local
from soba.session.options import SessionOptions

_MAX_MINUTES = 2


async def try_agent(
    config: Config, resolved: ResolvedRuntime, announce: Callable[[Plan], None], notify: Emit
) -> tuple[Plan, list[Check], Spending]:
    """Give the agent one prompt, in an empty folder, and stop it at its first call or retry."""
    settings = Settings(
        default_models=config.settings.default_models,
        acp_agents=config.settings.acp_agents,
        reasoning=config.settings.reasoning,
        registry=config.settings.registry,  # it names keys that the agent must not be given
        max_cost=config.settings.max_cost,
        max_turns=1,
        max_run_minutes=_MAX_MINUTES,
        permissions="ask",  # only in this mode does Codex hold every command, and nobody answers
    )
    options = SessionOptions(
        choice=RuntimeChoice(resolved.id, resolved.model, "own-key"),
        access="none",
        save=False,
        record=False,
    )
    secrets, deltas, prompt = known_secrets(config), 0, prompts.image_prompt()
    with tempfile.TemporaryDirectory(prefix="soba-") as folder:
        empty = replace(
            config,
            settings=settings,
            workspace=Path(folder).resolve(),
            worktree=None,
            given_keys=tuple(secrets),
        )
        async with open_local(empty, options) as session:
            plan = Plan(
                runtime=session.runtime_id,
                model=session.model,
                cost_class=session.cost_class,
                reasoning=str(session.runtime_status().effective),
            )
            announce(plan)

            def watch(event: Event) -> None:
                nonlocal deltas
                deltas += isinstance(event, TextDelta)
                if isinstance(event, RetryNotice):
                    session.stop_at_limit("retry", event.message)
                elif isinstance(event, ToolStarted):
                    session.stop_at_limit("tool", "It called a tool, so it was stopped.")
                else:
                    notify(event)

            text = f"Use no tool. {prompt.text} {prompts.COUNT_PROMPT}"
            result = await session.run(text, watch, prompt.images)
    spent = Spending(requests=1, usage=result.usage, cost=result.cost)
    if not result.usage.input_tokens:
        spent.unreported_requests, spent.cost = 1, None if plan.cost_class in METERED else 0.0
    checks = _judge(result, deltas)
    return plan, checks + ([] if result.error else [check_colours(result.text, secrets)]), spent


def _judge(result: Result, deltas: int) -> list[Check]:
    if error := result.error:
        status: CheckStatus = "not_known" if error.code == "tool" else "failed"
        return [Check("reply", status, error.message, needed=True)]
    checks = [Check("reply", "passed", f"{result.model} answered.", needed=True)]
    if deltas:
        checks.append(Check("streaming", "passed", f"It came in {plural(deltas, 'piece')}."))
    else:
        checks.append(Check("streaming", "not_supported", "The reply came whole."))
    if result.usage.input_tokens:
        checks.append(Check("usage", "passed", "The reply had token counts."))
    else:
        checks.append(Check("usage", "not_supported", "The reply had no token counts."))
    if cached := result.usage.cached_tokens:
        checks.append(Check("cache", "passed", f"{cached:,} tokens came from the cache."))
    return checks
