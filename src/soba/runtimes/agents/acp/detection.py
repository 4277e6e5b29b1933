"""Detecting what an ACP agent offers."""

import tempfile
from pathlib import Path

from soba.core.errors import ModelError
from soba.core.formatting import one_line
from soba.core.models import ReasoningSupport
from soba.core.offers import OfferedModel, RuntimeOffer, UnavailableRuntime
from soba.models.listing import known_efforts
from soba.runtimes.agents.acp.agent import AcpAgent, LaunchOptions
from soba.runtimes.agents.acp.connection import AcpConnection, Json, connect
from soba.runtimes.agents.acp.session_options import find_option
from soba.runtimes.agents.driver import AgentExecutable

_MAX_NAME_CHARACTERS = 300


async def probe(agent: AcpAgent, program: AgentExecutable) -> RuntimeOffer | UnavailableRuntime:
    """Open a session in an empty folder, which is how an agent shows its sign-in and its models."""
    signed_out = UnavailableRuntime(agent.id, "It is signed out.", agent.sign_in_command)
    if reason := agent.why_workspace_is_unsafe(agent.empty_folder):
        raise ModelError("config", reason)
    with tempfile.TemporaryDirectory(prefix="soba-acp-") as scratch:
        async with connect(agent, program, LaunchOptions(Path(scratch))) as connection:
            try:
                folder = str(agent.empty_folder)
                opened = await connection.call("session/new", cwd=folder, mcpServers=[])
            except ModelError as error:
                if error.code == "auth":
                    return signed_out
                raise
            models = _offered_models(connection, opened)
    if agent.is_signed_out(program, [model.id for model in models]):
        return signed_out
    return RuntimeOffer(
        id=agent.id,
        name=agent.name,
        version=connection.version,
        family="agent",
        models=models,
        native_tools=agent.native_tools,
        cost_class=agent.settings.cost_class,
        app_tools=agent.takes_mcp_servers,
    )


def takes_images(connection: AcpConnection) -> bool:
    """Whether a prompt may hold an image."""
    return bool((connection.capabilities.get("promptCapabilities") or {}).get("image"))


def _offered_models(connection: AcpConnection, opened: Json) -> tuple[OfferedModel, ...]:
    """The agent's models, its default first. It lists reasoning levels only for that one."""
    vision = None if takes_images(connection) else False
    if not (models := find_option(opened, "model")):
        return () if vision is None else (OfferedModel("auto", vision=False),)
    levels = find_option(opened, "thought_level")
    efforts = known_efforts(list(levels.names)) if levels else ()
    reasoning = ReasoningSupport("effort", efforts) if efforts else None
    return tuple(
        OfferedModel(
            model,
            name=one_line(models.names.get(model, ""), _MAX_NAME_CHARACTERS) or None,
            reasoning=reasoning if model == models.current else None,
            vision=vision,
        )
        for model in dict.fromkeys([models.current, *models.names])
        if model and model.isprintable() and len(model) <= _MAX_NAME_CHARACTERS
    )
