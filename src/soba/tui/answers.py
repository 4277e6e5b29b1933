"""What a typed answer means, in the interface and at a one-shot run's questions alike."""

from soba.core.approvals import Decision, refusal
from soba.tui.language import N_, _

_WORDS = {"y": N_("yes"), "a": N_("always"), "n": N_("no")}


def letter(text: str) -> str | None:
    """The option that `text` names, by its letter or its word."""
    said = text.casefold().rstrip(".!。")
    return next((key for key, word in _WORDS.items() if said in (key, word, _(word))), None)


def decision(text: str) -> Decision:
    """Whatever names no option refuses, and is the reason."""
    if key := letter(text):
        return Decision(key != "n", remember=key == "a")
    return refusal(text)
