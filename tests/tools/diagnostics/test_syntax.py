"""With no language server, a change's result names a new syntax error."""

import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from soba.tools.diagnostics import FileChange
from soba.tools.diagnostics.syntax import MAX_PARSED_BYTES, new_syntax_error
from support.diagnostics import create, edit, reports, write

PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor} syntax"


def error(name, before, after):
    before, after = (text.encode() if isinstance(text, str) else text for text in (before, after))
    found = new_syntax_error(FileChange(Path("/w", name), before, after))
    return found and (found.line, found.column)


def test_a_result_names_a_new_syntax_error_and_no_old_one(soba, workspace, capfd, recwarn, patient):
    create({"a.py": "x = 1\n", "b.json": '{"a": 1}\n', "c.toml": "a = 1\n"})
    results = soba.use(
        [
            edit("a.py", "x = 1", "é = '\\d'\nx = 1if é else 2"),
            edit("a.py", "x = ", "é = ("),
            edit("a.py", "else 2", "else 3"),
            edit("b.json", "1}", '1\n "b": 2}'),
            edit("c.toml", "a = 1", "a = 1\nb = "),
            write("d.txt", "("),
        ]
    )
    found = reports(results)
    assert found[:4] == [
        "",
        f"New errors:\na.py:2:5: '(' was never closed [{PYTHON}]",
        "",
        "New errors:\nb.json:2:2: Expecting ',' delimiter [JSON syntax]",
    ]
    assert found[4].startswith("New errors:\nc.toml:2:5: Invalid value [TOML 1.")
    assert found[5] == ""
    assert "é = (" in (workspace / "a.py").read_text()
    assert capfd.readouterr().err == ""
    assert [one for one in recwarn if one.category in (SyntaxWarning, DeprecationWarning)] == []


CASES = [
    ("a.py", None, "def f(:\n", (1, 7)),
    ("a.pyi", "", "if x:\npass\n", (2, 1)),
    ("a.py", "x = 1", 'x = "😀é" 1', (1, 10)),
    ("a.py", "x = 1", "\ufeffx = 2\r\n", None),
    ("a.py", "\ufeffx = 1", "\ufeffx = = 2", (1, 5)),
    ("a.py", None, b"# coding: latin-1\nx = '\xe9'\n", None),
    ("a.py", None, b"# coding: latin-1\nx = '\xe9'\n)", (3, 1)),
    ("a.py", None, "# coding: nonesuch\n", (1, 1)),
    ("a.py", None, "await x\n", None),
    ("a.py", "x = 1", "def f():\n    await x\n", (2, 5)),
    ("a.py", None, "def f(): ...\nreturn 1\n", (2, 1)),
    ("a.py", None, "f(a=1, a=2)\n", (1, 8)),
    ("a.py", "return 1\n", "return 2\n", None),
    ("a.py", "return 1\n", "x = (\nreturn 1\n", (1, 5)),
    ("a.ipynb", None, "[cell 1: code]\nx = 1\n", (1, 2)),
    ("a.py", "print 'a'\n", "print 'a'\n)", None),
    ("a.py", None, "type X = int\n", None),
    ("a.py", None, "def f[T = int](x: T): ...\n", None),
    ("a.py", None, "class C[T]: ...\n", None),
    ("a.py", None, 'x = f"{d["a"]}"\n', None),
    ("a.py", None, "x = f\"{'\\n'.join(y)}\"\n", None),
    ("a.py", None, 'x = f"{\n    y\n}"\n', None),
    ("a.py", None, "try: ...\nexcept A, b.B: ...\n", None),
    ("a.py", None, 'x = t"{y}"\n', None),
    ("a.py", None, "lazy import json\n", None),
    ("a.py", "x = 1", None, None),
    ("a.json", "{}", '{"a": 1,\n// why\n"b": 2}', (2, 1)),
    ("a.json", "{}", "\ufeff[1]", None),
    ("a.json", "{}", "\n", None),
    ("a.json", "{}", "[" + "1" * 9000 + "]", None),
    ("a.json", "{} // why", '{"a": "//", /* b */ "c": [1,],} // why', None),
    ("a.json", "{} // why", '// why\n{"a" 1}', (2, 6)),
    ("a.json", "{} // why", "{} /* why", (1, 4)),
    ("a.json", "{{ template }}", "{{ other }}", None),
    ("a.json", None, "[1]".encode("utf-16"), None),
    ("tsconfig.json", "{}", '{"a": 1, // why\n}', None),
    ("tsconfig.json", "{}", '{"a": 1 // why\n"b": 2}', (2, 1)),
    *((name, None, "// why\n{}", None) for name in ("a.jsonc", "tsconfig.app.json")),
    *((name, None, "// why\n{}", None) for name in (".vscode/tasks.json", ".eslintrc.json")),
    ("package.json", None, "// why\n{}", (1, 1)),
    ("a.toml", None, "\ufeffa = 1\n", None),
    ("a.toml", "a = 1\n", "a = 1\na = 2\n", (2, 6)),
    ("a.toml", "a = 1\n", "a = 1\nb = [\n", (2, 1)),
    ("a.toml", "a = = 1\n", "a = = 2\n", None),
]


def test_what_counts_as_a_new_syntax_error():
    assert [(*case[:3], error(*case[:3])) for case in CASES] == CASES


@pytest.mark.slow
def test_huge_or_deep_input_is_passed_over():
    many = MAX_PARSED_BYTES // 4
    for name, text in [
        ("a.py", ")" * (MAX_PARSED_BYTES + 1)),
        ("a.py", "-" * many + "1"),
        ("a.py", "1" + "+1" * many),
        ("a.py", "a" + ".b" * many),
        ("a.json", "[" * many),
        ("a.jsonc", "[" * many),
        ("a.toml", "a = " + "[" * many),
        ("a.toml", "a." * many + "a = = 1"),
        ("a.toml", "[" + '"a".' * (many - 9) + "a]]"),
    ]:
        assert error(name, None, text) is None, text[:20]
    for name, text in [
        ("a.py", "(" * many),
        ("a.jsonc", "/* " * many),
        ("a.jsonc", '"' + '\\"' * many),
        ("a.toml", ",a" * many),
        ("a.toml", ',"' * many),
    ]:
        assert error(name, None, text)[0] == 1, text[:20]


VALUES = st.recursive(
    st.none() | st.integers() | st.text('/*",]}\\\n a'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('/*"'), inner),
    max_leaves=6,
)


@pytest.mark.slow
@given(VALUES)
def test_comments_never_make_valid_json_look_broken(value):
    text = json.dumps(value, indent=1).replace("\n", ' /* " */ // "\n')
    assert error("a.jsonc", None, text) is None
    assert error("a.jsonc", None, text + "\n]") == (text.count("\n") + 2, 1)


@given(st.sampled_from(["a.py", "a.json", "a.jsonc", "a.toml"]), st.binary(max_size=30))
def test_unchanged_content_never_has_a_new_error(name, data):
    assert error(name, data, data) is None
