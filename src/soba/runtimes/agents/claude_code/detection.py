"""What the installed Claude Code offers, found with no request to a model."""

import asyncio
import contextlib
import re
import tempfile
from pathlib import Path
from typing import get_args

import msgspec

from soba.core.models import Effort, Pricing, ReasoningSupport
from soba.core.offers import Offer, OfferedModel, UnavailableRuntime
from soba.runtimes.agents.claude_code.control_protocol import NAME, Json, connected
from soba.runtimes.agents.claude_code.errors import SIGN_IN
from soba.runtimes.agents.claude_code.permissions import TOOLS
from soba.runtimes.agents.driver import AgentProgram
from soba.runtimes.agents.process import start_agent_process

_ID = "claude-code"
_OLDEST = (2, 1, 248)
"""Earlier versions ignore `client_composed`."""
_ALIASES = ("haiku", "sonnet", "opus", "fable")
_FLAT_PLANS = ("pro", "max", "team")
"""An enterprise plan may be billed by use."""


async def probe(program: AgentProgram) -> Offer | UnavailableRuntime:
    with tempfile.TemporaryDirectory(prefix="soba-probe-") as name:
        folder = Path(name)
        version = re.search(r"(\d+)\.(\d+)\.(\d+)", await _output(program, folder, "--version"))
        if version and tuple(map(int, version.groups())) < _OLDEST:
            reason = f"Version {version[0]} is too old: a prompt could make it read any file."
            return UnavailableRuntime(_ID, reason, "claude update")
        asking = asyncio.create_task(_sign_in(program, folder))
        try:
            async with connected(program, folder, ["--no-session-persistence"], {}, {}) as channel:
                hello = await channel.call("initialize")
            status = await asking
        finally:
            asking.cancel()
            await asyncio.gather(asking, return_exceptions=True)
    if status.get("loggedIn") is False:
        return UnavailableRuntime(_ID, "It is signed out.", SIGN_IN)
    flat = status.get("authMethod") == "claude.ai" and status.get("subscriptionType") in _FLAT_PLANS
    flat = flat and not key_source(hello)
    models = _models(hello.get("models") or [], priced=not flat)
    return Offer(
        id=_ID,
        name=NAME,
        version=version[0] if version else None,
        family="agent",
        models=models,
        native_tools=TOOLS,
        cost_class="subscription" if flat else "own-key",
        pricing=models[0].pricing,
        signed_in=True if status.get("loggedIn") else None,
    )


def key_source(hello: Json) -> str | None:
    """By the reply to `initialize`, where an API key is from. One pays over any subscription."""
    source = (hello.get("account") or {}).get("apiKeySource")
    return None if source in (None, "none") else str(source)


async def _output(program: AgentProgram, folder: Path, *arguments: str) -> str:
    async with start_agent_process(
        NAME, [program.path, *arguments], program.environment, folder
    ) as child:
        assert child.process.stdout
        return (await child.process.stdout.read()).decode(errors="replace")


async def _sign_in(program: AgentProgram, folder: Path) -> Json:
    text = await _output(program, folder, "--setting-sources=user", "auth", "status")
    with contextlib.suppress(ValueError):
        return msgspec.json.decode(text, type=Json)
    return {}


def _models(listed: list[Json], *, priced: bool) -> tuple[OfferedModel, ...]:
    """Its entry `default` is Auto, and only says which of the others goes first."""
    entries = {entry["value"]: entry for entry in listed if entry.get("value")}
    default = entries.pop("default", {}).get("resolvedModel")
    ordered = sorted(entries.values(), key=lambda entry: entry.get("resolvedModel") != default)
    ordered += [{"value": alias} for alias in _ALIASES if alias not in entries]
    return tuple(_model(entry, priced) for entry in ordered)


def _model(entry: Json, priced: bool) -> OfferedModel:
    efforts = tuple(e for e in entry.get("supportedEffortLevels") or () if e in get_args(Effort))
    price = re.search(r"\$(\d+\.?\d*)/\$(\d+\.?\d*) per Mtok", entry.get("description") or "")
    return OfferedModel(
        id=entry["value"],
        name=entry.get("displayName"),
        reasoning=ReasoningSupport("effort", efforts) if efforts else None,
        pricing=Pricing(float(price[1]), float(price[2])) if price and priced else None,
    )
