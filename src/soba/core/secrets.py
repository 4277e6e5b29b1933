"""Keeping keys out of everything that is shown, stored or sent on."""

from collections.abc import Iterable, Iterator

MASK = "[key hidden]"

# Local servers are given placeholders such as "x" or "ollama", which also occur in honest text.
_SHORTEST_KEY = 8
_PLACEHOLDERS = {"lm-studio", "lmstudio", "not-needed", "placeholder", "password", "postgres"}
# Longer than the prefixes that all of a provider's keys share, such as "sk-ant-api03-".
_SHORTEST_PART = 16


class Secrets:
    """The keys known to a session."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        real = {key for key in keys if len(key) >= _SHORTEST_KEY} - _PLACEHOLDERS
        # Longest first, so that a key which contains another is hidden whole.
        self._keys = sorted(real, key=len, reverse=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def scrub(self, text: str) -> str:
        """Mask each key, and each long start or end of one, as a cut line leaves."""
        text = self.scrub_whole(text)
        kept, done = [], 0
        for start, end in sorted(span for key in self._keys for span in _parts(key, text)):
            if start >= done:
                kept.append(text[done:start])
            done = max(done, end)
        return MASK.join([*kept, text[done:]])

    def scrub_whole(self, text: str) -> str:
        """Mask only whole keys, in text whose rest is still to come."""
        for key in self._keys:
            text = text.replace(key, MASK)
        return text

    def found_in(self, text: str) -> bool:
        """Whether `scrub` would mask anything."""
        return any(k[:_SHORTEST_PART] in text or k[-_SHORTEST_PART:] in text for k in self._keys)


def _parts(key: str, text: str) -> Iterator[tuple[int, int]]:
    for start in _places(key[:_SHORTEST_PART], text):
        yield start, start + _shared(key, text[start : start + len(key)])
    for place in _places(tail := key[-_SHORTEST_PART:], text):
        end = place + len(tail)
        yield end - _shared(key[::-1], text[max(0, end - len(key)) : end][::-1]), end


def _shared(key: str, text: str) -> int:
    """How many characters `text`, which is no longer than `key`, starts with of it."""
    return next((index for index, found in enumerate(text) if found != key[index]), len(text))


def _places(part: str, text: str) -> Iterator[int]:
    place = -1
    while (place := text.find(part, place + 1)) >= 0:
        yield place
