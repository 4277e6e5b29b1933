"""The answers to an approval question, for the interface and for one-shot runs."""

from collections.abc import Container

from soba.core.approvals import ApprovalRequest, Decision, user_denial
from soba.tui.language import N_, _

_OPTION_WORDS = {
    "y": N_("yes"),
    "a": N_("always"),
    "p": N_("prefix"),
    "s": N_("save"),
    "n": N_("no"),
}
_BASIC_LETTERS = ("y", "a", "n")


def answer_options(request: ApprovalRequest) -> dict[str, str]:
    """Map the letter of each answer that `request` offers to its label in the interface."""
    remembered = {
        "edit": _("yes, and every edit in this session"),
        "command": _("yes, and this exact command for the rest of the session"),
    }.get(request.kind, _("yes, and this tool for the rest of the session"))
    if request.host:
        remembered = _("yes, and this host for the rest of the session")
    options = {"y": _("yes, once"), "a": remembered}
    if prefix := request.prefix:
        options["p"] = _("yes, and `{prefix} …` in the sandbox for this session", prefix=prefix)
    if request.can_save and prefix:
        options["s"] = _("yes, and save `{prefix} …` for this workspace's sandbox", prefix=prefix)
    elif request.can_save:
        options["s"] = _("yes, and save this host for every later session too")
    return options | {"n": _("no, and tell the model why")}


def option_letter(text: str, offered: Container[str] = ()) -> str | None:
    """Return the letter that `text` is, or whose word it is, in English or translated.

    "y", "a" and "n" always count. Any other counts only if it is `offered`.
    """
    answer = text.casefold().rstrip(".!。")
    for key, word in _OPTION_WORDS.items():
        if answer in (key, word, _(word)) and (key in _BASIC_LETTERS or key in offered):
            return key
    return None


def parse_decision(text: str, request: ApprovalRequest) -> Decision:
    """Turn a typed answer into a decision. Text that names no option refuses, as the reason."""
    if key := option_letter(text, answer_options(request)):
        return Decision(key != "n", remember=key == "a", prefix=key == "p", save=key == "s")
    return user_denial(text)
