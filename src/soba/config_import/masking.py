"""Hiding the secrets in entries that are about to be shown, without hiding what they do."""

import re
from typing import Any

from soba.core.secrets import MASK, Secrets

_SECRET_NAME = r"(?:key|token|secret|pass(?:w(?:or)?d)?|pwd|auth(?:orization)?|cookie|credentials?)"
# A value stops at a space, `@` or shell syntax, so no mask covers a command, a host or a `${VAR}`.
_VALUE = r"""[^\s"'`$;&|<>(){}\\,\[\]@\0]"""
_QUOTE = r"""\\?["']?"""
_ASSIGNMENT = rf"{_SECRET_NAME}{_QUOTE}(?:=|: |:(?={_VALUE}{{0,40}}\d)){_QUOTE}"
_FLAG = rf"""--[\w-]{{0,30}}{_SECRET_NAME}(?: |", "){_QUOTE}"""
_PATTERNS = (
    # Each has one group, for the text before the secret.
    re.compile(rf"(?i)(\b(?:bearer|basic) ){_VALUE}{{8,}}"),
    re.compile(rf"(?i)({_ASSIGNMENT}|{_FLAG})(?!bearer |basic |[-/~.]){_VALUE}+"),
    re.compile(r"""(://[^\s/:@"]{0,99}:)[^\s/@"$]+(?=@)"""),
    re.compile(
        r"(?<![\w./@-])()(?:sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AIza|eyJ)[\w.-]{12,}"
    ),
    # A long run of letters and digits, unless it is part of a host's or a file's name.
    re.compile(r"(?<![A-Za-z0-9.])()(?=[A-Za-z]*+\d)[A-Za-z0-9]{20,}+(?!\.\w)"),
)
_REFERENCE = re.compile(r"(\$\{[\w:]+(?::-)?\})")


def mask_text(text: str, secrets: Secrets) -> str:
    """Mask the keys that Soba knows, and whatever has the form or the place of one."""
    for pattern in _PATTERNS:
        text = pattern.sub("\\1\0", text)
    return secrets.scrub(text).replace("\0", MASK)


def mask_server(entry: dict[str, Any], *, from_repository: bool) -> dict[str, Any]:
    """Mask the values of a server's `env` and `headers`, except for their references.

    A repository's values are there to be checked, so only those with a secret's name are masked.
    """
    masked = dict(entry)
    for key in entry.keys() & {"env", "headers"}:
        masked[key] = {
            name: _mask_value(value)
            if not from_repository or re.search(_SECRET_NAME, name, re.IGNORECASE)
            else value
            for name, value in entry[key].items()
        }
    return masked


def _mask_value(value: Any) -> str:
    parts = _REFERENCE.split(str(value))
    return "".join(
        part if index % 2 or part.strip().lower() in ("", "bearer", "basic") else MASK
        for index, part in enumerate(parts)
    )
