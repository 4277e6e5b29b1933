"""The model that answers one request, and the record of what it has used."""

from collections.abc import AsyncGenerator
from typing import Any

from msgspec import Struct

from soba.gateway.completion_cost import CompletionUsage
from soba.models.client import ModelClient
from soba.runtimes.model_runtime import ModelRuntime

Documents = AsyncGenerator[tuple[dict[str, Any], bool], None]
"""Each JSON document of an answer, and whether it is all of an answer that is not streamed."""


class ModelCall(Struct, frozen=True):
    """The runtime that was chosen for a request, its client, and the usage to keep up to date."""

    runtime: ModelRuntime
    client: ModelClient
    used: CompletionUsage

    @property
    def model_name(self) -> str:
        """The `model` that an answer names, which is `RUNTIME/MODEL`."""
        return f"{self.runtime.id}/{self.runtime.model}"
