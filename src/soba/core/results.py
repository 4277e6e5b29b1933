"""The result of a run: its status, error, token usage and checks."""

import os
import weakref
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct, structs

from soba.core.models import CostClass
from soba.core.usage import Usage as Usage

RunStatus = Literal["completed", "limit", "stalled", "cancelled", "failed"]

CHECK_COMMAND_PATTERN = r"^\s*[^\s\x00][^\x00]*$"
"""What a check command must match: it is not blank, and holds no NUL."""
CHECK_FAILED = "check_failed"
"""The error code of a run whose check failed for the last time, or could not be run."""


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


class RuntimeReceipt(Struct, frozen=True, kw_only=True):
    """One runtime's part in a run that had several: how it ended, and what it cost."""

    runtime: str
    model: str
    cost_class: CostClass
    status: RunStatus
    error_code: str = ""
    """Why it did not complete, as in `RunError.code`."""
    usage: Usage = Usage()
    cost: float | None = None
    cost_estimated: bool = False
    agent: str = ""
    """The name of the sub-agent that it served, if it did not serve the run itself."""


class Result(Struct, frozen=True, kw_only=True, weakref=True):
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
    """The run's id. It is empty only for a run that was cancelled before a hub had accepted it."""
    runtimes: tuple[RuntimeReceipt, ...] = ()
    """Each runtime's part, in the order in which they ended. It is empty if one did everything."""

    def read_file(self, path: str | os.PathLike[str]) -> bytes:
        """Return a file that a run with `keep_files` changed, as it was when the run ended.

        `path` is as in `changed`. This blocks while it downloads from a hub. It raises SobaError,
        whose `code` says why the file cannot be had.
        """
        from soba.core.kept_files import KeptFileError, not_kept_error, parse_path

        if id(self) not in _file_readers:
            raise KeptFileError(
                "This result was unpickled or rebuilt, so it has no access to its run's files. "
                "Use the result that the run returned, or attach to a hub's run again.",
                "result_detached",
            )
        if not (read := file_reader(self)):
            raise not_kept_error()
        return read(parse_path(path))

    def __copy__(self) -> "Result":
        return self.__replace__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Result":
        import copy

        return self.__replace__(output=copy.deepcopy(self.output, memo))

    def __replace__(self, **changes: Any) -> "Result":
        other = structs.replace(self, **changes)
        if id(self) in _file_readers:
            set_file_reader(other, file_reader(self))
        return other


FileReader = Callable[[str], bytes]
"""Returns a kept file's content, given its checked path. Raises KeptFileError."""

# A reader may hold a hub's key. Kept outside the result, it is beyond the reach of `repr`, `vars`,
# pickling and every encoder. Results are told apart by identity, as equal ones may differ in this.
_file_readers: dict[int, tuple["weakref.ref[Result]", FileReader | None]] = {}


def set_file_reader(result: Result, reader: FileReader | None) -> None:
    """Have `result.read_file` call `reader`, which is None for a run that kept no files."""
    key, forget = id(result), _file_readers.pop
    _file_readers[key] = weakref.ref(result, lambda _: forget(key, None)), reader


def file_reader(result: Result) -> FileReader | None:
    """The reader that `set_file_reader` has given a result, if any."""
    return _file_readers.get(id(result), (None, None))[1]
