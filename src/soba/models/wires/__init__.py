"""The providers' API formats ("wires"), one module each. A run imports only the one it uses."""

import importlib
from typing import Any, Protocol, cast

from soba.config.settings import WireName
from soba.core.protocols import ModelRequest
from soba.models.request_settings import RequestSettings
from soba.models.wires.stream_parser import ModelStreamParser

_MODULES = {
    "openai": "chat",
    "openai-responses": "responses",
    "anthropic": "anthropic",
    "ollama": "ollama",
}


class WireFormat(Protocol):
    """What each wire module provides: a route, a request builder and a response parser."""

    ROUTE: str
    Reader: type[ModelStreamParser]

    def request_body(self, request: ModelRequest, settings: RequestSettings) -> dict[str, Any]:
        """Build the JSON body to post to `ROUTE`."""


def load_wire(name: WireName) -> WireFormat:
    """Import and return the module that implements a wire."""
    return cast(WireFormat, importlib.import_module(f"{__name__}.{_MODULES[name]}"))
