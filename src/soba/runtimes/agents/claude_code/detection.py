"""Detecting what the installed Claude Code offers, with no request to a model."""

import asyncio
import contextlib
import re
import tempfile
from pathlib import Path
from typing import get_args

import msgspec

from soba.core.models import Effort, Pricing, ReasoningSupport
from soba.core.offers import OfferedModel, RuntimeOffer, UnavailableRuntime
from soba.runtimes.agents.claude_code.control_protocol import DISPLAY_NAME, Json, connect
from soba.runtimes.agents.claude_code.error_mapping import SIGN_IN_COMMAND
from soba.runtimes.agents.claude_code.native_tools import NATIVE_TOOLS
from soba.runtimes.agents.driver import AgentExecutable
from soba.runtimes.agents.process import start_agent_process

_RUNTIME_ID = "claude-code"
_MIN_VERSION = (2, 1, 248)
"""The first version that honours `client_composed`."""
_MODEL_ALIASES = ("haiku", "sonnet", "opus", "fable")
_FLAT_RATE_PLANS = ("pro", "max", "team")
"""The plans with a fixed price. An enterprise plan may be billed by use."""


async def probe(program: AgentExecutable) -> RuntimeOffer | UnavailableRuntime:
    """Ask Claude Code for its version, sign-in and models. An old or signed-out one is refused."""
    with tempfile.TemporaryDirectory(prefix="soba-probe-") as name:
        folder = Path(name)
        version = re.search(
            r"(\d+)\.(\d+)\.(\d+)", await _command_output(program, folder, "--version")
        )
        if version and tuple(map(int, version.groups())) < _MIN_VERSION:
            reason = f"Version {version[0]} is too old: a prompt could make it read any file."
            return UnavailableRuntime(_RUNTIME_ID, reason, "claude update")
        auth_task = asyncio.create_task(_auth_status(program, folder))
        try:
            async with connect(program, folder, ["--no-session-persistence"], {}, {}) as channel:
                initialize_response = await channel.call("initialize")
            status = await auth_task
        finally:
            auth_task.cancel()
            await asyncio.gather(auth_task, return_exceptions=True)
    if status.get("loggedIn") is False:
        return UnavailableRuntime(_RUNTIME_ID, "It is signed out.", SIGN_IN_COMMAND)
    flat_rate = (
        status.get("authMethod") == "claude.ai"
        and status.get("subscriptionType") in _FLAT_RATE_PLANS
    )
    flat_rate = flat_rate and not api_key_source(initialize_response)
    models = _offered_models(initialize_response.get("models") or [], priced=not flat_rate)
    return RuntimeOffer(
        id=_RUNTIME_ID,
        name=DISPLAY_NAME,
        version=version[0] if version else None,
        family="agent",
        models=models,
        native_tools=NATIVE_TOOLS,
        cost_class="subscription" if flat_rate else "own-key",
        pricing=models[0].pricing,
        signed_in=True if status.get("loggedIn") else None,
    )


def api_key_source(initialize_response: Json) -> str | None:
    """Return where Claude Code's API key comes from, or None if it has none.

    A key is billed even if there is also a subscription.
    """
    source = (initialize_response.get("account") or {}).get("apiKeySource")
    return None if source in (None, "none") else str(source)


async def _command_output(program: AgentExecutable, folder: Path, *arguments: str) -> str:
    async with start_agent_process(
        DISPLAY_NAME, [program.path, *arguments], program.environment, folder
    ) as child:
        assert child.process.stdout
        return (await child.process.stdout.read()).decode(errors="replace")


async def _auth_status(program: AgentExecutable, folder: Path) -> Json:
    text = await _command_output(program, folder, "--setting-sources=user", "auth", "status")
    with contextlib.suppress(ValueError):
        return msgspec.json.decode(text, type=Json)
    return {}


def _offered_models(listed: list[Json], *, priced: bool) -> tuple[OfferedModel, ...]:
    """Convert Claude Code's list of models, with its default first.

    The entry `default` is not a model: it only says which of the others goes first.
    """
    entries = {entry["value"]: entry for entry in listed if entry.get("value")}
    default = entries.pop("default", {}).get("resolvedModel")
    ordered = sorted(entries.values(), key=lambda entry: entry.get("resolvedModel") != default)
    ordered += [{"value": alias} for alias in _MODEL_ALIASES if alias not in entries]
    return tuple(_offered_model(entry, priced) for entry in ordered)


def _offered_model(entry: Json, priced: bool) -> OfferedModel:
    efforts = tuple(e for e in entry.get("supportedEffortLevels") or () if e in get_args(Effort))
    price = re.search(r"\$(\d+\.?\d*)/\$(\d+\.?\d*) per Mtok", entry.get("description") or "")
    return OfferedModel(
        id=entry["value"],
        name=entry.get("displayName"),
        reasoning=ReasoningSupport("effort", efforts) if efforts else None,
        pricing=Pricing(float(price[1]), float(price[2])) if price and priced else None,
        vision=True,
    )
