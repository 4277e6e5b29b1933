"""Finding where a value departs from a JSON Schema. Some schemas make this take for ever."""

import datetime
import itertools
import uuid
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

import jsonschema
import msgspec
import referencing

from soba.core.text import head_and_tail
from soba.engine.output.schema_check import dialect_of

_MAX_ERRORS = 10
_MAX_ERROR_BYTES = 400
# Those that become Python types, so that an answer which passes on a worker converts in the app.
_FORMAT_TYPES = {
    "date": datetime.date,
    "date-time": datetime.datetime,
    "time": datetime.time,
    "uuid": uuid.UUID,
    "decimal": Decimal,
}


def schema_errors(schema: dict[str, Any], value: Any) -> list[str]:
    """The first few ways in which `value` fails a schema that `check_schema` has passed."""
    dialect = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
        dialect_of(schema), {"multipleOf": _multiple_of}
    )
    validator = dialect(schema, registry=referencing.Registry(), format_checker=_format_checker())
    try:
        errors = [*itertools.islice(validator.iter_errors(value), _MAX_ERRORS)]
    except RecursionError:
        return ["$: it is nested too deeply for this schema"]
    causes = (jsonschema.exceptions.best_match([error]) for error in errors)
    return [head_and_tail(f"{e.json_path}: {e.message}", _MAX_ERROR_BYTES) for e in causes]


def _multiple_of(
    validator: Any, divisor: float, value: Any, schema: Any
) -> Iterator[jsonschema.ValidationError]:
    """Divide the numbers as they are written. As floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {divisor}")


def _format_checker() -> jsonschema.FormatChecker:
    checker = jsonschema.FormatChecker(["email", "ipv4", "ipv6"])
    for name, kind in _FORMAT_TYPES.items():

        def conforms(value: object, kind: type = kind) -> bool:
            return not isinstance(value, str) or msgspec.convert(value, kind) is not None

        checker.checks(name, raises=msgspec.ValidationError)(conforms)
    return checker
