"""Typed output under Claude Code, which gives the model a tool for it with `--json-schema`.

Left alone, Claude Code would ask again by itself, outside the run's limits and its count of
attempts. So Soba ends the turn at the first answer, whether that is a call of the tool or text.
"""

import msgspec

from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code.control_protocol import Json

TOOL = "StructuredOutput"
STOP_CALLBACK = "soba_answered"
_MAX_ARGUMENT_BYTES = 120_000  # Linux allows one argument 128 KiB


def schema_argument(bridge: AgentBridge) -> str | None:
    """The value of `--json-schema`, if the run has a schema that fits on a command line."""
    encoded = msgspec.json.encode(bridge.output_schema.schema) if bridge.output_schema else b""
    return encoded.decode() if 0 < len(encoded) <= _MAX_ARGUMENT_BYTES else None


def callbacks(bridge: AgentBridge) -> Json:
    """The callback at which Claude Code is kept from asking again after an answer in text."""
    return {"Stop": [{"hookCallbackIds": [STOP_CALLBACK]}]} if bridge.output_schema else {}
