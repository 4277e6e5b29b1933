"""What a session asks of any runtime."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from soba.core.models import CostClass, Reasoning
from soba.core.protocols import ModelRequest
from soba.engine.compaction.limits import CompactionLimits
from soba.engine.run_context import RunContext, RunOutcome


class RuntimeStatus(Struct, frozen=True, kw_only=True):
    """How the next request would be made, for a front end to show."""

    requested: Reasoning
    effective: Reasoning
    choices: Sequence[Reasoning]
    tokens: int
    assumed: bool = False
    limits: CompactionLimits | None = None
    """None for a runtime that manages its own window."""


class Runtime(Protocol):
    auto_compact: bool

    @property
    def id(self) -> str: ...

    @property
    def model(self) -> str: ...

    @property
    def cost_class(self) -> CostClass: ...

    @property
    def context_window(self) -> int: ...

    @property
    def supports_images(self) -> bool:
        """False if the model is known not to take images."""

    async def run(self, job: RunContext) -> RunOutcome:
        """Add what happens to the job's conversation, and emit it. May raise SobaError."""

    async def compact(self, job: RunContext) -> RunOutcome: ...

    def request_reasoning(self, requested: Reasoning) -> None: ...

    def standing(self, request: ModelRequest) -> RuntimeStatus: ...

    async def aclose(self) -> None: ...
