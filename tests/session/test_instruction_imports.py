"""Which mentions in Markdown are imports."""

import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from soba.core.markdown_imports import find_imports
from support.claude_code import Harness
from support.instructions import marks, write

IMPORTS = (
    *("@F", "See @F.", "See @F, then go", "(see @F)", "**@F**", "_@F_", "> @F", "# @F", "@F#part"),
    *("- a\n    - @F", "[@F](x)", "`code` @F", "a ` b @F", "```\ncode\n```\n@F"),
)
NOT_IMPORTS = (
    *("`x @F `", "``a ` @F ``", "```\n@F\n```", "~~~\n@F\n~~~", "````\n```\n@F\n````", "a@F"),
    *("text\n\n    @F", "- a\n  ```\n  @F\n  ```", "<!-- @F -->", "<div>\n@F\n</div>", "\\@F"),
    *("(@F)", '"@F"', "x:@F"),
)


def document(forms):
    return "\n\nText.\n\n".join(form.replace("F", f"f{n}.md") for n, form in enumerate(forms))


@given(st.lists(st.sampled_from(IMPORTS + NOT_IMPORTS), max_size=8))
def test_only_mentions_in_prose_are_imports(forms):
    wanted = [f"f{n}.md" for n, form in enumerate(forms) if form in IMPORTS]
    assert find_imports(document(forms), lambda path: True) == wanted


@given(st.text("@`~<>!-\\ \n\t\0#*_[]./aé", max_size=60))
def test_any_text_gives_distinct_paths_that_it_has(text):
    found = find_imports(text, lambda path: True)
    assert len(set(found)) == len(found)
    assert all(f"@{path}" in text.replace("\\ ", " ") and "\0" not in path for path in found)


@pytest.mark.slow
def test_claude_code_imports_the_same_files(soba, server, monkeypatch):
    forms = IMPORTS + NOT_IMPORTS
    write({"CLAUDE.md": f"{document(forms)}\n\n@deep/1.md @a\\ b.md", "a b.md": "MARK-space"})
    write({f"f{n}.md": f"MARK-f{n}" for n in range(len(forms))})
    write({f"deep/{n}.md": f"MARK-deep{n} @{n + 1}.md" for n in range(1, 8)})
    soba.run("Hi.")
    with Harness(monkeypatch) as claude:
        claude.play("Hi.")
        subprocess.run(["claude", "-p", "Hi"], stdin=subprocess.DEVNULL, check=True)
        assert marks(claude.server.last) == marks(server.last)
    assert len([m for m in marks(server.last) if re.match(r"f\d", m)]) == len(IMPORTS)
