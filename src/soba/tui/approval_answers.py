"""Parsing a typed answer to an approval question, for the interface and for one-shot runs."""

from soba.core.approvals import Decision, user_denial
from soba.tui.language import N_, _

_OPTION_WORDS = {"y": N_("yes"), "a": N_("always"), "n": N_("no")}


def option_letter(text: str) -> str | None:
    """Return "y", "a" or "n" if `text` is that letter or its word, in English or translated."""
    answer = text.casefold().rstrip(".!。")
    return next(
        (key for key, word in _OPTION_WORDS.items() if answer in (key, word, _(word))), None
    )


def parse_decision(text: str) -> Decision:
    """Turn a typed answer into a decision. Text that names no option refuses, as the reason."""
    if key := option_letter(text):
        return Decision(key != "n", remember=key == "a")
    return user_denial(text)
