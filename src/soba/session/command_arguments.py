"""Putting what follows a command's name into its text."""

import re
from collections.abc import Mapping, Sequence

# A quote counts only around a whole word, so that an apostrophe is just a character.
_WORD = re.compile(r"""([\w-]+=)?("[^"]*"|'[^']*'|“[^“”]*”)(?!\S)|\S+""")
_PLACEHOLDER = re.compile(
    r"(?P<escape>\\)?\$(?:"
    r"ARGUMENTS\[(?P<index>[0-9]{1,4})\]"
    r"|(?P<position>[1-9])(?![0-9]|[.,][0-9]|[kKM]\b)"  # not a price
    r"|\{(?P<braced>[A-Z_]+)\}"
    r"|(?P<name>[A-Za-z_]\w*))"
)
_ZERO = re.compile(r"(?<!\\)\$0(?![0-9]|[.,][0-9])")


def split_arguments(text: str) -> list[str]:
    """Split arguments at spaces, except within quotes. No input is an error."""
    return [(w[1] or "") + w[2][1:-1] if w[2] else w[0] for w in _WORD.finditer(text)]


def join_arguments(words: Sequence[str]) -> str:
    """Join the words that a shell has split, so that `split_arguments` keeps each one whole."""

    def quote(word: str) -> str:
        spellings = (word, f'"{word}"', f"'{word}'", f"“{word}”")
        return next((one for one in spellings if split_arguments(one) == [word]), word)

    return " ".join(map(quote, words))


def counts_from_zero(template: str) -> bool:
    """Whether a text has `$0`, which is the first argument in Claude Code and nothing here."""
    return bool(_ZERO.search(template))


def fill_template(
    template: str, arguments: str, names: Sequence[str], variables: Mapping[str, str]
) -> str:
    """Replace the placeholders in one pass, so that none in an argument is expanded.

    `names` are those of the first arguments. If a word ends up nowhere, all are appended.
    """
    words, used = split_arguments(arguments), set[int]()
    positions = {int(found["position"] or 0) for found in _PLACEHOLDER.finditer(template)}

    def word(index: int) -> str:
        used.add(index)
        return words[index] if index < len(words) else ""

    def replacement(found: re.Match[str]) -> str:
        name, position = found["name"] or found["braced"], int(found["position"] or 0)
        if name and name != "ARGUMENTS" and name not in names and name not in variables:
            return found[0]
        if found["escape"]:
            return found[0][1:]
        if name == "ARGUMENTS":
            used.update(range(len(words)))
            return arguments
        if name:
            return word(names.index(name)) if name in names else variables[name]
        if not position:
            return word(int(found["index"]))
        # With no word for it, `$2` after `$1` is an optional argument. Otherwise it is likelier
        # to be a price, or part of a script.
        is_optional = words and positions.issuperset(range(1, position))
        return word(position - 1) if position <= len(words) or is_optional else found[0]

    text = _PLACEHOLDER.sub(replacement, template)
    if words and (not used.issuperset(range(len(words))) or counts_from_zero(template)):
        text += f"\n\nARGUMENTS: {arguments}"
    return text
