"""Text for editors, which render all of it as Markdown."""

import re

from soba.core import formatting
from soba.core.results import Result


def fenced(text: str) -> str:
    fence, body = _ticks(text, 3), text.removesuffix("\n")
    return f"{fence}\n{body}\n{fence}"


def receipt(result: Result) -> str:
    """What changed and what was checked afterwards. Empty if nothing changed."""
    return "\n".join(f"- {line}" for line, _ in formatting.receipt(result, _code))


def _code(line: str) -> str:
    ticks = _ticks(line, 1)
    return f"{ticks} {line} {ticks}" if "`" in line else f"`{line}`"


def _ticks(text: str, least: int) -> str:
    """More backticks than any run in `text`, which then cannot close them."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
