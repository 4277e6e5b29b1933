"""`read` of a Jupyter notebook."""

import base64
import json
import random

from hypothesis import given
from hypothesis import strategies as st

from soba.tools.files.notebook_text import notebook_text
from support.script import call

IMAGE = base64.b64encode(random.Random(0).randbytes(3000)).decode()


def notebook(*cells):
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5})


def code(source, *outputs):
    return {"cell_type": "code", "source": source, "metadata": {}, "outputs": outputs}


def stream(text, name="stdout"):
    return {"output_type": "stream", "name": name, "text": text}


def display(data):
    return {"output_type": "display_data", "data": data}


def read(path="a.ipynb", **arguments):
    return call("read", path=path, **arguments)


def test_cells_come_with_text_outputs_and_no_base64(soba, workspace):
    error = {"output_type": "error", "ename": "KeyError", "evalue": "'x'"}
    cells = [
        {"cell_type": "markdown", "source": f"# Título\n![](data:image/png;base64,{IMAGE})"},
        code(
            ["if x:\n", '\tprint("a\\n")'],
            stream(["10%\r", "50%"]),
            stream("\r100%\r\n"),
            stream("\x1b[33mcareful\x1b[0m\n", "stderr"),
            display({"image/png": IMAGE, "text/plain": ["<Figure>"]}),
            display({"text/plain": "<IPython.core.display.HTML object>", "text/html": "<b>1</b>"}),
            display({"application/json": {"a": float("nan")}}),
            stream(f"b'{IMAGE}' {'7' * 200}"),
            7,
        ),
        code("", error | {"traceback": ["\x1b[0;31mKeyError\x1b[0m: 'x'"]}, error),
    ]
    (workspace / "a.ipynb").write_text(notebook(*cells))
    whole, page = soba.use([read(), read(offset=4, limit=2)])
    assert whole == (
        "[cell 1: markdown]\n# Título\n![](data:image/png;base64,[base64 omitted])\n"
        '[cell 2: code]\nif x:\n\tprint("a\\n")\n[output]\n100%\n[stderr]\ncareful\n'
        "[output: image/png omitted]\n<Figure>\n[output]\n<b>1</b>\n"
        f"[output]\n{{\"a\": NaN}}\n[output]\nb'[base64 omitted]' {'7' * 200}\n"
        "[output: not valid]\n[cell 3: code]\n[error]\nKeyError: 'x'\n[error]\nKeyError: 'x'\n"
    )
    assert page == "[cell 2: code]\nif x:\n\n[Lines 4-5 of 24. For more, use offset=6.]"


def test_a_long_output_keeps_its_ends(soba, workspace):
    lines = [stream(f"epoch {n}\n") for n in range(20_000)]
    (workspace / "a.ipynb").write_text(notebook(code("train()", *lines), code("done")))
    (text,) = soba.use(read(), overrides={"limits": {"readLines": 1000}})
    assert text.startswith("[cell 1: code]\ntrain()\n[output]\nepoch 0\n") and len(text) < 4100
    assert "bytes cut" in text and text.endswith("epoch 19999\n[cell 2: code]\ndone\n")


def test_write_replaces_only_a_notebook_that_was_shown_as_plain_text(soba, workspace):
    valid = notebook(code("x", display({"image/png": IMAGE})))
    files = {"a.ipynb": valid, "merge.ipynb": '{"cells": [\n<<<<<<< HEAD\n', "list.ipynb": "[]"}
    for name, text in files.items():
        (workspace / name).write_text(text)
    results = soba.use([*map(read, files), *(call("write", path=n, content="{}") for n in files)])
    assert results[1:3] == [files["merge.ipynb"], "[]"]
    assert [(workspace / name).read_text() for name in files] == [valid, "{}", "{}"]


@given(st.lists(st.text('a \t\n\r"\\[]\x1bя😀\u2028'), min_size=1))
def test_sources_are_verbatim(sources):
    text = notebook_text(notebook(*(code(s.splitlines(True)) for s in sources)).encode())
    assert all(f"[cell {n}: code]\n{source}" in text for n, source in enumerate(sources, 1))


KEYS = ["output_type", "name", "text", "data", "text/plain", "traceback", "ename", "\ud800"]
values = st.recursive(
    st.sampled_from([None, 1, "stream", "error", "\x1b[", "\x1b]8", "\ud800"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)


@given(values)
def test_no_output_hides_the_source(output):
    text = notebook_text(notebook(code("x", output)).encode())
    assert text.startswith("[cell 1: code]\nx\n[") and "\x1b" not in text
