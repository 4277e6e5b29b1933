"""The models and reasoning levels that an agent lists as it opens a session, and choosing one."""

from msgspec import Struct

from soba.core.errors import ModelError
from soba.core.models import Effort
from soba.runtimes.agents.acp.connection import AcpConnection, Json


class SessionOption(Struct, frozen=True):
    """One setting of an agent's session."""

    id: str | None
    """None for the list of models that predates configuration options."""
    current: str
    names: dict[str, str]
    """The display name of each value."""


def find_option(opened: Json, category: str) -> SessionOption | None:
    """The option for `model` or `thought_level` in the reply that opened a session."""
    for option in opened.get("configOptions") or ():
        if option.get("category") == category and option.get("type") == "select":
            values = (one for item in option["options"] for one in item.get("options", [item]))
            names = {str(one["value"]): str(one.get("name") or "") for one in values}
            return SessionOption(option["id"], str(option["currentValue"]), names)
    if category == "model" and (models := opened.get("models")):
        listed = models["availableModels"]
        names = {str(one["modelId"]): str(one.get("name") or "") for one in listed}
        return SessionOption(None, str(models["currentModelId"]), names)
    return None


async def choose(
    connection: AcpConnection,
    session_id: str,
    opened: Json,
    model: str | None,
    effort: Effort | None,
) -> str | None:
    """Set a session's model and reasoning, and return its model if known. Raises ModelError."""

    async def set_option(option: SessionOption, value: str) -> Json:
        if option.id is None:
            return await connection.call("session/set_model", sessionId=session_id, modelId=value)
        return await connection.call(
            "session/set_config_option", sessionId=session_id, configId=option.id, value=value
        )

    models = find_option(opened, "model")
    if model and not models:
        raise ModelError("config", f"This agent has no choice of model, so it cannot use {model}.")
    if model and models and model != models.current:
        opened = await set_option(models, model)
    if effort:
        if not (levels := find_option(opened, "thought_level")) or effort not in levels.names:
            raise ModelError("config", f"This agent's model has no reasoning level `{effort}`.")
        await set_option(levels, effort)
    return model or (models.current if models else None)
