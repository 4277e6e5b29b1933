"""Translating the interface's messages into the user's language."""

import gettext
from pathlib import Path

LANGUAGES = {"en": "English", "ru": "Русский", "zh": "中文"}

_catalogue = gettext.NullTranslations()
current = "en"


def set_language(language: str) -> None:
    """Translate into `language` from now on. One that has no catalogue gets English."""
    global _catalogue, current
    folder = Path(__file__).with_name("locale")
    _catalogue, current = gettext.translation("soba", folder, [language], fallback=True), language


def _(message: str, **values: object) -> str:
    """Translate `message`, and fill in its `{placeholders}` from `values`."""
    return _catalogue.gettext(message).format(**values)


def N_(message: str) -> str:
    """Mark a message for the catalogues without translating it. `_` does that where it is shown."""
    return message
