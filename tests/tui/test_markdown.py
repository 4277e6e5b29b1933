"""What streamed Markdown and a tool's output look like once printed."""

import io

import pytest
from pygments.lexers.python import PythonLexer
from rich.console import Console
from rich.theme import Theme

from soba.core.text import apply_carriage_returns, strip_control_characters
from soba.tui.highlighting import SyntaxHighlighter
from soba.tui.markdown import MarkdownStream, render_inline
from soba.tui.themes import ROLES


class Paper:
    theme, width = "graphite", 80

    def __init__(self):
        theme = Theme(dict.fromkeys(ROLES, "none"))
        self.console = Console(file=io.StringIO(), width=80, theme=theme)

    def print(self, renderable, wrap=True):
        self.console.print(renderable, soft_wrap=not wrap)

    def blank_line(self):
        pass


def shown(source):
    stream = MarkdownStream(paper := Paper())
    stream.feed(source)
    stream.close()
    return [line.rstrip() for line in paper.console.file.getvalue().splitlines()]


@pytest.mark.parametrize(
    "block",
    [
        "Text\n\n    {}",
        "> ```py\n> {}\n> ```",
        "> ```\n> {}",
        ">     {}",
        "- ```py\n  {}\n  ```",
        "1. Step\n\n   ```\n   {}\n   ```",
        "- Item\n\n      {}",
    ],
)
def test_code_is_unchanged_wherever_it_is(block):
    code = "# *a* `b` &amp; \\*"
    *lines, last = shown(block.format(code) + "\n**After**")
    assert lines[-1].endswith(code) and last == "After" and "```" not in "".join(lines)


def test_a_nested_list_is_not_code():
    assert shown("- a\n    - **b**\n\n      *c*") == ["• a", "    • b", "      c"]


@pytest.mark.parametrize("text", ["__init__.py", "a*b*c", "x**2 + y**2", "a/**/*.py b/**/*.c"])
def test_code_in_prose_keeps_its_characters(text):
    assert render_inline(f"See {text}, **now** or _later_.").plain == f"See {text}, now or later."


def test_table_cells():
    heading, _, first, second = shown("| One | Two |\n|-|-|\n|| second |\n| `a\\|b` | c\\|d |")
    assert first.index("second") == heading.index("Two") and second.split() == ["a|b", "c|d"]


def test_a_table_needs_no_outer_bars_and_a_bar_makes_no_table():
    prose, heading, _, row, item = shown("Run a | b\nOne | Two\n--- | ---\n1 | 2\n- c | d")
    assert (prose, item) == ("Run a | b", "• c | d")
    assert (heading.split(), row.split()) == (["One", "Two"], ["1", "2"])


def test_headings_and_images():
    assert shown("## In C# ##\n# C#\n![A plot](a.png)") == ["In C#", "C#", "A plot (a.png)"]


def test_highlighting_is_linear_and_follows_a_string_across_lines(monkeypatch):
    lexed, get_tokens = [], PythonLexer.get_tokens
    monkeypatch.setattr(
        PythonLexer, "get_tokens", lambda self, text: lexed.append(text) or get_tokens(self, text)
    )
    lines = ['x = """', *["    return 1"] * 150, '"""', *["    return 1"] * 150]
    colours = [
        {span.style.color for span in text.spans}
        for text in map(SyntaxHighlighter("python", "one-dark").highlight_line, lines)
    ]
    assert len(colours[150]) == 1 and len(colours[-1]) > 1
    assert len("".join(lexed)) < 2 * len("\n".join(lines))


def test_a_redrawn_line_keeps_its_last_state():
    assert (
        strip_control_characters(apply_carriage_returns("1%\r50%\rdone\x1b(B\x1b[m\r\nnext\r"))
        == "done\nnext"
    )
