"""One module for each wire. A run imports only the one that it speaks."""

import importlib
from typing import Any, Protocol, cast

from soba.config.settings import WireName
from soba.core.protocols import ModelRequest
from soba.models.request_settings import RequestSettings
from soba.models.wires.stream_parser import StreamParser

_MODULES = {
    "openai": "chat",
    "openai-responses": "responses",
    "anthropic": "anthropic",
    "ollama": "ollama",
}


class Wire(Protocol):
    ROUTE: str
    Reader: type[StreamParser]

    def body(self, request: ModelRequest, target: RequestSettings) -> dict[str, Any]: ...


def wire(name: WireName) -> Wire:
    return cast(Wire, importlib.import_module(f"{__name__}.{_MODULES[name]}"))
