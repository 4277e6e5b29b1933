"""Ranking MCP tools by how well their names and descriptions match a few words."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from soba.core.protocols import ToolSpec

# BM25's usual constants: how soon repeats of a word stop counting, and how much length costs.
_SATURATION, _LENGTH_PENALTY = 1.2, 0.75
_NAME_WEIGHT = 3
_PREFIX_WEIGHT = 0.5
_STOP_WORDS = {"a", "an", "the", "of", "to", "in", "on", "for", "and", "or", "mcp", "tool"}
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")  # Chinese and Japanese have no spaces


def rank(query: str, specs: Sequence[ToolSpec]) -> list[int]:
    """The indexes of the tools that match a word of `query`, best first."""
    names = [Counter(_stems(spec.name)) for spec in specs]
    texts = [
        Counter(_stems(" ".join([spec.description, *spec.parameters["properties"]])))
        for spec in specs
    ]
    scores = [0.0] * len(specs)
    for weight, fields in ((_NAME_WEIGHT, names), (1, texts)):
        average = sum(field.total() for field in fields) / max(1, len(fields)) or 1
        for word in dict.fromkeys(_stems(query)):
            counts = {n: count for n, field in enumerate(fields) if (count := _count(word, field))}
            rarity = math.log(1 + (len(specs) - len(counts) + 0.5) / (len(counts) + 0.5))
            for n, count in counts.items():
                length = 1 - _LENGTH_PENALTY + _LENGTH_PENALTY * fields[n].total() / average
                scores[n] += weight * rarity * count / (count + _SATURATION * length)
    return sorted((n for n, score in enumerate(scores) if score), key=lambda n: -scores[n])


def _count(word: str, field: Counter[str]) -> float:
    """How often `word` occurs. A short form, such as "repo" for "repository", counts for less."""
    if word in field or len(word) < 3:
        return field[word]
    return _PREFIX_WEIGHT * any(
        one.startswith(word) or (len(one) > 3 and word.startswith(one)) for one in field
    )


def _stems(text: str) -> list[str]:
    """Split text and identifiers into words, without the commonest English endings."""
    words = _WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())
    return [
        re.sub(r"(?<=\w{3})(ies|ing|ed|es|e|y|(?<!s)s)$", "", word)
        for word in words
        if word not in _STOP_WORDS
    ]
