"""Syntax checks for Python, JSON and TOML, which need no language server."""

import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from soba.tools.diagnostics.change import FileChange, Problem

MAX_PARSED_BYTES = 256 << 10
"""Parsing holds up the whole process, so a larger file is not checked."""

_Parser = Callable[[bytes], Problem | None]

# The patterns are compiled on first use, since most changes need none.
_JSON_WITH_COMMENTS = (
    r"(?i)\.jsonc$"
    r"|/\.(?:vscode|devcontainer|zed)/"
    r"|/(?:[^/]*[.-])?[tj]sconfig[^/]*$"
    r"|/\.[^/]*rc(?:\.[^/]*)?\.json$"
    r"|/(?:appsettings|api-extractor)[^/]*$"
    r"|/\.?(?:devcontainer|deno|biome|turbo|nx|rush|tslint|typedoc|tsdoc|cspell|pyrightconfig"
    r"|launchSettings|language-configuration|markdownlint|babel\.config|wrangler)\.json$"
)
_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
# tomllib takes quadratic time and memory in the number of a key's parts.
_LONG_TOML_KEY = (
    r"""(?m)(?:^[ \t\[]*+|[{,])(?:(?:[\w \t-]|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')++\.){64}"""
)

# What the line of an error looks like, if it has syntax that came with that version of Python.
_NEWER_PYTHON = {
    (3, 12): r"^\s*type\s+\w+\s*[\[=]|\b(?:def|class)\s+\w+\s*\["
    r"""|(?i:\b(?:fr?|rf))(["']).*\{(?:[^{}]*(?:\1[^{}]*\1|\\)[^{}]*[{}]|\s*$)""",
    (3, 13): r"\b(?:def|class|type)\s+\w+\s*\[[^\]]*=",
    (3, 14): r"""^\s*except\*?\s+[\w.]+(?:\s*,\s*[\w.]+)+\s*:|(?<![\w"'\\])(?i:tr?|rt)["']""",
    (3, 15): r"^\s*lazy\s+(?:import|from)\s",
}
_MAX_MATCHED_CHARS = 300


def new_syntax_error(change: FileChange) -> Problem | None:
    """Return the first syntax error in a changed file, if the file parsed before the change.

    A parser stops at its first error, so in a file that did not parse, any error may be old.
    """
    before, after = change.before or b"", change.after
    if not after or max(len(before), len(after)) > MAX_PARSED_BYTES:
        return None
    try:
        for parse in _parsers(change.target):
            if (problem := parse(after)) is None:
                return None
            if parse(before) is None:
                return problem
    except (RecursionError, MemoryError, ValueError):  # too deep, or in an unknown encoding
        pass
    return None


def _parsers(path: Path) -> list[_Parser]:
    """The parsers for a file, strictest first. The first that accepted its old content decides."""
    match path.suffix.lower():
        case ".py" | ".pyi" | ".pyw":
            return [partial(_parse_python, compiles=True), _parse_python]
        case ".toml":
            return [_parse_toml]
        case ".ipynb":
            return [_parse_json]
        case ".json" | ".jsonc":
            lenient = re.search(_JSON_WITH_COMMENTS, str(path))
            return (
                [_parse_json_with_comments] if lenient else [_parse_json, _parse_json_with_comments]
            )
    return []


def _parse_python(data: bytes, *, compiles: bool = False) -> Problem | None:
    """Raises ValueError if the error may be only that this Python is too old for the file.

    Some errors, such as `return` outside a function, are found only if it `compiles`.
    """
    import ast
    import io
    import tokenize

    parser = f"Python {sys.version_info.major}.{sys.version_info.minor} syntax"
    try:
        with warnings.catch_warnings(action="ignore"):
            encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if compiles else ast.PyCF_ONLY_AST
            # As text, or Python would count the columns of some errors in bytes.
            compile(data.decode(encoding), "", "exec", flags, dont_inherit=True)
    except LookupError as error:  # the coding line names a codec that is not for text
        return Problem(1, 1, str(error), parser)
    except SyntaxError as error:
        line = (error.text or "")[:_MAX_MATCHED_CHARS]
        for version, pattern in _NEWER_PYTHON.items():
            if sys.version_info < version and re.search(pattern, line):
                raise ValueError("The file may need a newer Python.") from error
        return Problem(error.lineno or 1, max(error.offset or 1, 1), error.msg, parser)
    return None


def _parse_json(data: bytes) -> Problem | None:
    return _parse_json_text(data.decode("utf-8-sig"))


def _parse_json_with_comments(data: bytes) -> Problem | None:
    """Parse JSON that may have comments and trailing commas. Blanking them keeps positions."""

    def blank(found: re.Match[str]) -> str:
        return found[1] or re.sub(r"[^\n]", " ", found[0])

    kept = rf"{_JSON_STRING}|/\*(?:(?!\*/).)*+\Z"  # a comment that never ends is an error
    text = re.sub(rf"(?s)({kept})|//[^\n]*|/\*.*?\*/", blank, data.decode("utf-8-sig"))
    return _parse_json_text(re.sub(rf"({_JSON_STRING})|,(?=\s*+[\]}}])", blank, text))


def _parse_json_text(text: str) -> Problem | None:
    import json

    try:
        if text.strip():
            json.loads(text, parse_int=str)  # Python refuses to convert a very long number
    except json.JSONDecodeError as error:
        return Problem(error.lineno, error.colno, error.msg.removesuffix(" at"), "JSON syntax")
    return None


def _parse_toml(data: bytes) -> Problem | None:
    import tomllib

    text = data.decode("utf-8-sig")
    if re.search(_LONG_TOML_KEY, text):
        raise ValueError("A key has too many parts to be parsed quickly.")
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        message, _, place = str(error).rpartition(" (at ")
        numbers = [int(number) for number in re.findall(r"\d+", place)]
        line, column = numbers or (text.rstrip().count("\n") + 1, 1)
        version = "1.0" if sys.version_info < (3, 15) else "1.1"
        return Problem(line, column, message, f"TOML {version} syntax")
    return None
