"""The result of a run: its status, error, token usage and checks."""

from typing import Any, Literal

from msgspec import Struct

RunStatus = Literal["completed", "limit", "stalled", "cancelled", "failed"]

CHECK_COMMAND_PATTERN = r"^\s*[^\s\x00][^\x00]*$"
"""What a check command must match: it is not blank, and holds no NUL."""
CHECK_FAILED = "check_failed"
"""The error code of a run whose check failed for the last time, or could not be run."""


class Usage(Struct, frozen=True):
    """Token counts. Cache counts are inside `input_tokens`, reasoning inside `output_tokens`."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(getattr(self, f) + getattr(other, f) for f in self.__struct_fields__))


class RunError(Struct, frozen=True):
    """Why a run did not complete."""

    code: str
    message: str


class ReceiptCheck(Struct, frozen=True, omit_defaults=True):
    """A check that ran after the last change. `exit_code` is None if its outcome is not known."""

    command: str
    exit_code: int | None
    exit_code_hidden: bool = False
    """Whether a pipe or a later command hid `exit_code`. Otherwise, None means unfinished."""


class Result(Struct, frozen=True, kw_only=True):
    """The outcome of a run: its status, its answer, its cost, and what it changed and checked."""

    status: RunStatus
    text: str = ""
    error: RunError | None = None
    usage: Usage = Usage()
    cost: float | None = None
    """The cost in US dollars. None is unknown, which is not the same as free."""
    cost_estimated: bool = False
    """Whether part of `cost` is Soba's estimate, for a request that did not report its usage."""
    session_id: str = ""
    runtime: str = ""
    model: str = ""
    changed: tuple[str, ...] = ()
    checks: tuple[ReceiptCheck, ...] = ()
    verified: bool | None = None
    """Whether the run ended with its check command passing. None if no check applied to it."""
    changed_tests: tuple[str, ...] = ()
    """The test files that existed before the run, and that it changed or deleted."""
    receipt_complete: bool = True
    """False if the run's machine was lost, so that it may have done and spent more than this."""
    output: Any = None
    """The validated answer of a run that was given `output`."""
    run_id: str = ""
