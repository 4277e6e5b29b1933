import json

import pytest

from support.command import defining
from support.script import call


def code(id, source, outputs=()):
    return {
        "cell_type": "code",
        "execution_count": 1,
        "id": id,
        "metadata": {"tags": ["keep"], "limit": float("inf")},
        "outputs": list(outputs),
        "source": source,
    }


def notebook():
    printed = {"name": "stdout", "output_type": "stream", "text": ['print("é")\n']}
    return {
        "cells": [
            {"cell_type": "markdown", "id": "a", "metadata": {}, "source": "# Title"},
            code("b", ["x = 1\n", 'print("é")'], [printed]),
            code("c", []),
        ],
        "metadata": {"kernelspec": {"name": "python3"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }


def edit(old, new, **arguments):
    return call("edit", path="n.ipynb", old=old, new=new, **arguments)


def sources(file):
    return ["".join(cell["source"]) for cell in json.loads(file.read_bytes())["cells"]]


@pytest.fixture
def file(workspace):
    (workspace / "n.ipynb").write_text(json.dumps(notebook(), indent=1, ensure_ascii=False))
    return workspace / "n.ipynb"


def test_a_cells_text_is_edited_and_the_layout_is_kept(soba, workspace):
    def saved(value, indent, ending, bom):
        text = json.dumps(value, indent=indent, ensure_ascii=False) + "\n"
        return (bom + text.replace("\n", ending)).encode()

    styles = [(1, "\n", ""), (2, "\r\n", "\ufeff"), ("\t", "\n", "")]
    calls = []
    for number, style in enumerate(styles):
        (workspace / f"{number}.ipynb").write_bytes(saved(notebook(), *style))
        change = {"old": '1\nprint("é")', "new": '2\nprint("a\\n\tb")\n'}
        calls.append(call("edit", path=f"{number}.ipynb", **change))
    assert soba.use(calls) == [f"Edited {number}.ipynb in cell 2." for number in range(3)]
    expected = notebook()
    expected["cells"][1]["source"] = ["x = 2\n", 'print("a\\n\tb")\n']
    for number, style in enumerate(styles):
        assert (workspace / f"{number}.ipynb").read_bytes() == saved(expected, *style)


def test_headers_fill_add_and_delete_cells(soba, file):
    soba.use(
        [
            edit("[cell 3: code]", "[cell 3: code]\ny = 2"),
            edit("y = 2", "y = 2\n[cell: markdown]\nNotes\n[cell 3: code]\nz = 3"),
            edit("[cell 1: markdown]\n# Title\n", ""),
        ]
    )
    assert sources(file) == ['x = 1\nprint("é")', "y = 2", "Notes", "z = 3"]
    cells = json.loads(file.read_text())["cells"]
    assert cells[0] == notebook()["cells"][1]
    assert [cell["cell_type"] for cell in cells] == ["code", "code", "markdown", "code"]
    assert len({cell["id"] for cell in cells}) == 4
    assert "outputs" not in cells[2] and cells[3]["outputs"] == []


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ("a\n", "a\n[cell 2: code]\nnew\n", [0, None, 1, 2, 3]),
        ("[cell 2: code]\n", "[cell 2: code]\nnew\n[cell 3: code]\n", [0, None, 1, 2, 3]),
        ("[cell 2: code]\nb\n", "", [0, 2, 3]),
        ("[cell 2: code]\nb\n[cell 3: code]\n[cell 4: code]", "[cell 2: code]", [0, 3]),
    ],
)
def test_other_cells_keep_their_source_and_outputs(soba, file, old, new, kept):
    cells = [code(str(n), text, [{"n": n}]) for n, text in enumerate(["a", "b\n", "", "d"])]
    file.write_text(json.dumps(notebook() | {"cells": cells}))
    soba.use(edit(old, new))
    after = json.loads(file.read_text())["cells"]
    assert [cells.index(cell) if cell in cells else None for cell in after] == kept
    assert all(cell["outputs"] == [] for cell in after if cell not in cells)


def test_a_header_is_never_matched_in_part(soba, file):
    soba.use([edit("1", "code"), edit("code", "7", all=True)])
    assert sources(file) == ["# Title", 'x = 7\nprint("é")', ""]


def test_no_change_breaks_the_notebook(soba, file):
    before = file.read_bytes()
    results = soba.use(
        [
            call("read", path="n.ipynb"),
            edit('"nbformat": 4,', '"nbformat": 4'),
            call("write", path="n.ipynb", content="[cell 1: code]\nx = 1\n"),
            edit("[cell 1: markdown]\n", ""),
            edit("[cell 2: code]\n", "[cell 2: code]"),
            edit("x = 1\nprint(e)", "x = 2"),
            call("write", path="n.ipynb", content='{"cells": []}'),
        ]
    )
    assert all("no longer be a notebook" in result for result in results[1:3])
    assert all("a line of its own" in result for result in results[3:5])
    assert "not found" in results[5] and "x = 1\n" in results[5]
    assert "Edit its cells" in results[6]
    assert file.read_bytes() == before


def test_metadata_and_a_damaged_notebook_are_edited_as_text(soba, file, workspace):
    (workspace / "bad.ipynb").write_text('{"cells": [,]}')
    soba.use([edit("python3", "julia"), call("edit", path="bad.ipynb", old=",", new="")])
    assert json.loads(file.read_text())["metadata"]["kernelspec"]["name"] == "julia"
    assert (workspace / "bad.ipynb").read_text() == '{"cells": []}'


def test_a_patch_changes_a_cell(soba, server, file):
    patch = '*** Begin Patch\n*** Update File: n.ipynb\n@@\n-x = 1\n+x = "2"\n*** End Patch'
    soba.use(
        call("apply_patch", patch=patch),
        overrides=defining(server.provider(editTool="apply_patch")),
    )
    assert sources(file) == ["# Title", 'x = "2"\nprint("é")', ""]
