"""Comparing paths as a file system that ignores case would."""

from pathlib import Path


def fold_case(path: Path | str) -> str:
    """Spell a path so that it equals any other that a file system could take for the same one."""
    text = str(path)
    if text.isascii():
        return text.lower()
    import unicodedata

    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())
