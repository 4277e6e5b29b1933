"""Turning the search tool's `pattern` into ripgrep's options.

The pattern is widened so that text which looks the same matches, however it is stored: with CRLF,
in either Unicode normalisation, or with bytes that are not UTF-8 between the parts that match.
"""

import re
from unicodedata import normalize

from soba.core.errors import ToolError

_MAX_LENGTH = 16384
_MAX_WIDE_LENGTH = 200
_NEWLINES = ("\\n", "\n")
_RETURNS = ("\\r", "\r")
# An escape, a group's name, or a character with its combining marks (or Hangul's jamo).
_TOKEN = re.compile(
    r"\\[pPxuU]\{[^}]*\}|\\.|\(\?P?<\w+>"
    r"|(?:[\w<=>]|[^\0-\x7f])[\u0300-\u036f\u1160-\u11ff\u3099\u309a]+|.",
    re.DOTALL,
)
_CLASS_TOKEN = re.compile(r"\\.|\[\^?\]?|.", re.DOTALL)
# These mean the same in bytes as in characters when they are repeated without a bound.
_ANY_BUT_ASCII = re.compile(r"\.|\[\^(?:\\[nrt\W]|[^\\\[])+\]")
# A newline, a class that lists one, or the usual way to write "any character".
_SPANS_LINES = re.compile(r"\\n|\n|\[(?!\^)(?:\\.|[^\\])*\\n.*|\[(?:\\s\\S|\\S\\s)\]")


def pattern_options(pattern: str, ignore_case: bool, multiline: bool) -> tuple[str, ...]:
    """The options that say what matches. The pattern is joined to its own, so it cannot be one."""
    if not pattern:
        return ("--files",)
    if len(pattern) > _MAX_LENGTH:
        raise ToolError(f"`pattern` is over {_MAX_LENGTH} characters long.")
    tokens = _tokens(pattern)
    if re.search(r"\(\?[a-zA-Z]*x", pattern):  # in verbose mode, a line break is only layout
        tokens = [" \n" if token == "\n" else token for token in tokens]
    # --crlf would also keep `.` and every class from matching a CR inside a line, as in a log.
    if not any(token in _RETURNS for token in tokens):  # in CRLF mode, `\r$` never matches
        tokens = [f"(?R:{token})" if token in ("^", "$") else token for token in tokens]
    widened = map(_widen, tokens, [*tokens[1:], ""])
    options = ["--regexp=" + "".join(widened)]
    if ignore_case:
        options.append("--ignore-case")
    if multiline or any(map(_SPANS_LINES.fullmatch, tokens)):
        options.append("--multiline")
    if multiline:
        options.append("--multiline-dotall")
    if "\\x00" in pattern:
        options.append("--text")
    return tuple(options)


def wide_text_pattern(pattern: str) -> str:
    """A pattern for the bytes of plain ASCII text in UTF-16 or UTF-32. Empty for any other."""
    if not 3 <= len(pattern) <= _MAX_WIDE_LENGTH or not re.fullmatch(r"[\w -]+", pattern, re.ASCII):
        return ""
    return r"\x00(?:\x00\x00)?".join(pattern)


def _tokens(pattern: str) -> list[str]:
    """Split a pattern into pieces that join to give it back. A character class is one piece."""
    tokens, start = [], 0
    while token := _TOKEN.match(pattern, start):
        end = _class_end(pattern, start) if token[0] == "[" else token.end()
        tokens.append(pattern[start:end])
        start = end
    return tokens


def _class_end(pattern: str, start: int) -> int:
    depth = 0
    for token in _CLASS_TOKEN.finditer(pattern, start):
        if token[0].startswith("["):
            depth += 1
        elif token[0] == "]":
            depth -= 1
            if depth == 0:
                return token.end()
    return len(pattern)


def _widen(token: str, following: str) -> str:
    if token in _NEWLINES:
        return r"(?:\r?\n)"
    if token.isascii():
        is_run = following in ("*", "+") and _ANY_BUT_ASCII.fullmatch(token)
        return f"(?-u:{token})" if is_run else token
    if token[0] in "\\[(":
        return token
    forms = dict.fromkeys([token, normalize("NFC", token), normalize("NFD", token)])
    return token if len(forms) == 1 else f"(?:{'|'.join(forms)})"
