"""Translating rules about commands. Soba's rules match the first whole words of a command."""

import re
import shlex
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from soba.config_import.findings import (
    ALLOWED,
    DENIED,
    Findings,
    ImportItem,
    Origin,
    UncopiedCommandRule,
)

ASK_REASON = 'Soba has no rule that asks. With "permissions": "ask", every command and edit asks.'

_QUOTED = re.compile(r"""'[^']*'|"[^"$`\\]*\"""")
# Shell syntax, a variable that is set, or a rule about another argument than the command.
_NOT_WORDS = re.compile(r"[|&;<>()$`\\\n]|^\w+\s*[=:]")
# Claude Code still asks when one of these would run another program, whatever the rule says.
_RUN_OTHERS = ("find", "flock", "ionice", "setsid", "watch")


def add_bash_rule(findings: Findings, origin: Origin, effect: str, rule: str, text: str) -> None:
    """Translate Claude Code's `Bash(text)`, whose `effect` is allow, ask or deny."""
    text = re.sub(r"\\([()])", r"\1", text).strip() or "*"
    if text.endswith(":*"):
        text = f"{text[:-2]} *"
    start, wildcard, rest = text.partition("*")
    words = [] if rest else _plain_words(start)
    ends_in_a_word = bool(wildcard) and not start.endswith(" ")
    if effect == "allow":
        if words and not wildcard:
            reason = "It allows one exact command, and a rule in Soba allows any more arguments."
        elif not words:
            reason = "Soba allows a command by its first words, and no such rule is as narrow."
        elif words[0] in _RUN_OTHERS:
            reason = "In Soba it would also allow the programs that this one runs."
        else:
            return add_prefix(findings, origin, effect, rule, words)
        return findings.omit(origin, f"allow {rule}", reason)
    if effect == "deny" and words:
        caution = "" if wildcard else "Stricter: it also denies this command with more arguments."
        add_prefix(findings, origin, effect, rule, words, caution)
        if not ends_in_a_word:
            return None
        reason = "Soba matches whole words, so a longer last word is not denied."
    elif effect == "deny":
        reason = "Soba denies a command by its first words. A PreToolUse hook can check the rest."
    else:
        reason = ASK_REASON
    findings.omit(origin, f"{effect} {rule}", reason, restriction=True)
    findings.command_limits.append(
        UncopiedCommandRule(origin, f"{effect} {rule}", _known_start(text))
    )
    return None


def add_prefix(
    findings: Findings,
    origin: Origin,
    effect: str,
    rule: str,
    words: Sequence[str],
    caution: str = "",
) -> None:
    """Translate a rule about the commands that start with `words`."""
    prefix = shlex.join(words)
    if effect != "ask" and prefix.isprintable():
        findings.add(ALLOWED if effect == "allow" else DENIED, prefix, prefix, origin, caution)
        return
    reason = ASK_REASON if effect == "ask" else "It has a control character or an unusual space."
    findings.omit(origin, f"{effect} {rule}", reason, restriction=effect != "allow")
    if effect != "allow":
        start = f"{' '.join(words)} "
        findings.command_limits.append(UncopiedCommandRule(origin, f"{effect} {rule}", start))


def withhold_wider_rules(findings: Findings) -> None:
    """Take out each allow rule that would be wider without a rule that Soba cannot copy."""
    kept: list[ImportItem] = []
    limits = findings.command_limits
    users = _LimitIndex(limit for limit in limits if not limit.origin.folder)
    workspaces = _LimitIndex(limit for limit in limits if limit.origin.folder)
    for item in findings.items:
        if item.target == ALLOWED and limits:
            start = f"{' '.join(shlex.split(item.value))} "
            if limit := users.overlapping(start) or workspaces.overlapping(start):
                reason = f"It would be wider without `{limit.rule}`, which Soba cannot copy."
                findings.omit(item.origin, f"allow {item.value}", reason)
                if item.origin.folder or not limit.origin.folder:
                    continue
                # One folder's rule must not take away what was imported for all of them.
                item = replace(item, only_keep=True)
        kept.append(item)
    findings.items = kept


class _LimitIndex:
    """Finds a limit that shares commands with a prefix, without comparing it with each."""

    def __init__(self, limits: Iterable[UncopiedCommandRule]) -> None:
        self._by_start = {limit.start: limit for limit in limits}
        self._starts = sorted(self._by_start)

    def overlapping(self, start: str) -> UncopiedCommandRule | None:
        index = bisect_left(self._starts, start)
        longer = (one for one in self._starts[index : index + 1] if one.startswith(start))
        shorter = (start[:length] for length in range(len(start)))
        return next(filter(None, map(self._by_start.get, (*longer, *shorter))), None)


def _plain_words(text: str) -> list[str]:
    """Split one simple command into words. Anything else has none."""
    if _NOT_WORDS.search(_QUOTED.sub("x", text)):
        return []
    try:
        return shlex.split(text)
    except ValueError:
        return []


def _known_start(pattern: str) -> str:
    """The text with which every command that fits a pattern starts, whatever its quotes."""
    if re.match(r"\w+\s*[=:]", pattern):
        return ""
    return re.sub(r"\s+", " ", re.split(r"""[*'"\\|&;<>()$`]""", f"{pattern} ", maxsplit=1)[0])
