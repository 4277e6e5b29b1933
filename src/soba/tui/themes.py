"""Colour themes.

No theme paints the background, so `paper` is for a light terminal and the rest for a dark one.
"""

from msgspec import Struct


class Theme(Struct, frozen=True):
    """The colour for each role that text can have in the interface."""

    accent: str
    muted: str
    good: str
    warning: str
    bad: str
    code: str
    panel: str
    """The background of the completion menu."""
    panel_text: str
    syntax: str
    """The name of a Pygments style."""


# fmt: off
THEMES = {
    "graphite": Theme(
        "#87afff", "#8a8a8a", "#87d787", "#ffd75f", "#ff8787", "#d7af87", "#3a3a3a", "#e4e4e4",
        "one-dark",
    ),
    "forest": Theme(
        "#87d75f", "#87af87", "#5fd7af", "#d7d75f", "#ff875f", "#d7d787", "#005f00", "#eeeeee",
        "gruvbox-dark",
    ),
    "paper": Theme(
        "#005faf", "#6c6c6c", "#008700", "#af5f00", "#d70000", "#870087", "#dadada", "#1c1c1c",
        "xcode",
    ),
    "highContrast": Theme(
        "#00ffff", "#d0d0d0", "#00ff00", "#ffff00", "#ff5f5f", "#ffafff", "#0000af", "#ffffff",
        "github-dark",
    ),
}
# fmt: on

ROLES = ("accent", "muted", "good", "warning", "bad", "code")


def live_styles(theme: Theme) -> dict[str, str]:
    """Return the theme as prompt_toolkit's styles for the live area."""
    panel = f"noreverse bg:{theme.panel} {theme.panel_text}"
    return {role: getattr(theme, role) for role in ROLES} | {
        "completion-menu": panel,
        "completion-menu.completion.current": f"{panel} reverse bold",
        "completion-menu.meta.completion": panel,
        "completion-menu.meta.completion.current": f"{panel} reverse",
        "search-toolbar.prompt": theme.accent,
    }
