"""Turning valid JSON into the app's own type."""

from typing import Any

from msgspec.structs import replace

from soba.core.output_spec import INVALID_OUTPUT, OutputSpec
from soba.core.results import Result, RunError
from soba.core.text import head_and_tail

_MAX_ERROR_BYTES = 4000


def convert_output(spec: OutputSpec, value: Any) -> Any:
    """Return `value` as the app's type. Raises ValueError, whatever the type's own code raises."""
    try:
        return spec.convert(value) if spec.convert else value
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError) else repr(error)
        raise ValueError(head_and_tail(cause, _MAX_ERROR_BYTES)) from error


def with_converted_output(result: Result, spec: OutputSpec) -> Result:
    """A hub's `result` with its `output` as the app's type, or as a failure if that refuses it."""
    if result.status != "completed":
        return result
    if lacks_output(result):
        message = "The run has no `output`. Give `output` when you start it."
    else:
        try:
            return replace(result, output=convert_output(spec, result.output))
        except ValueError as error:
            message = f"The answer meets the schema, but the `output` type refuses it: {error}"
    return without_output(result, message)


def lacks_output(result: Result) -> bool:
    """Whether a result has no output. One whose output is JSON's null has that as its text."""
    return result.output is None and result.text != "null"


def without_output(result: Result, message: str) -> Result:
    """`result` as that of a run which has failed for want of a valid output."""
    error = RunError(INVALID_OUTPUT, message)
    verified = None if result.verified is None else False
    return replace(result, status="failed", error=error, output=None, verified=verified)
