import pytest

from support.script import call


def edits(*pairs, path="a", **arguments):
    items = [dict(zip(("old", "new", "all"), pair, strict=False)) for pair in pairs]
    return call("edit", path=path, edits=items, **arguments)


@pytest.fixture
def file(workspace):
    (workspace / "a").write_bytes(b"one\r\ntwo\r\nx x\r\n")
    return workspace / "a"


def test_edits_apply_in_order_after_one_approval(soba, file):
    asked = []
    [result] = soba.use(
        edits(("two", "2\nnew"), ("new", "newer"), ("x", "y", True)),
        overrides={"permissions": "ask"},
        approve=lambda request: asked.append(request) or True,
    )
    assert file.read_bytes() == b"one\r\n2\r\nnewer\r\ny y\r\n"
    assert result == "Edited a with 3 edits: at line 2, at line 3, in 2 places."
    [request] = asked
    assert "+newer\n+y y\n" in request.diff


def test_one_failure_applies_none_and_each_failure_is_named(soba, file):
    [result] = soba.use(edits(("one", "1"), ("twoo", "2"), ("x", "y")))
    assert file.read_bytes() == b"one\r\ntwo\r\nx x\r\n"
    assert result.startswith("Nothing was changed.")
    assert "Edit 2 of 3: `old` was not found" in result
    assert "Edit 3 of 3: `old` matches 2 places" in result


def test_the_two_forms_are_not_mixed_unless_one_is_empty(soba, file):
    mixed, everywhere, empty, many, growing, *_ = soba.use(
        [
            edits(("one", "1"), old="two", new="2"),
            edits(("x", "y"), all=True),
            edits(),
            edits(*[("one", "one!")] * 201),
            edits(*[("x", "x" * 50, True)] * 9),
            edits(("one", "1"), old="", new="", all=False),
            edits(old="two", new="2"),
        ]
    )
    assert "only inside its items" in mixed and mixed == everywhere
    assert "missing required field `old`" in empty and "edits?: [{old, new, all?}]" in empty
    assert "over 200" in many and "too much" in growing
    assert file.read_bytes() == b"1\r\n2\r\nx x\r\n"
