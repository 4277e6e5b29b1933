"""Markdown code blocks and code spans that the text inside them cannot close."""

import re


def code_block(text: str, language: str = "") -> str:
    """Put `text` in a fenced code block. One final newline is dropped."""
    fence, body = _backticks(text, 3), text.removesuffix("\n")
    return f"{fence}{language}\n{body}\n{fence}"


def code_span(text: str) -> str:
    """Put `text` in an inline code span, with its lines joined by spaces."""
    ticks, padding = _backticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{padding}{' '.join(text.splitlines())}{padding}{ticks}"


def _backticks(text: str, minimum: int) -> str:
    """Return at least `minimum` backticks, and more than the longest run of them in `text`."""
    return "`" * max([minimum, *(len(run) + 1 for run in re.findall("`+", text))])
