import difflib
import os
from codecs import BOM_UTF8

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.command import cli, configure, defining, full_disk, of_type
from support.script import call


def patch(*parts):
    return call("apply_patch", patch="\n".join(["*** Begin Patch", *parts, "*** End Patch"]))


def tree(folder):
    paths = sorted(folder.rglob("*"))
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


@pytest.fixture
def patching(server):
    return defining(server.provider(editTool="apply_patch"))


@pytest.fixture
def files(workspace):
    for name in ("a", "b", "c"):
        (workspace / name).write_text(f"{name}1\n{name}2\n")
    (workspace / "b").chmod(0o755)
    return tree(workspace)


EVERY_KIND = (
    "*** Update File: a\n@@\n a1\n-a2\n+A2",
    "*** Update File: b\n*** Move to: new/deep/b\n@@\n-b1\n+B1",
    "*** Delete File: c",
    "*** Add File: d\n+d1\n+",
)


def test_one_patch_adds_updates_moves_and_deletes_and_is_undone(soba, workspace, files, patching):
    asked = []
    events = soba.events(
        patch(*EVERY_KIND),
        "Done.",
        overrides=patching | {"permissions": "ask"},
        approve=lambda request: asked.append(request) or True,
    )
    assert tree(workspace) == {
        "a": b"a1\nA2\n",
        "d": b"d1\n\n",
        "new": False,
        "new/deep": False,
        "new/deep/b": b"B1\nb2\n",
    }
    assert os.access(workspace / "new/deep/b", os.X_OK)
    [request], [finished] = asked, of_type(events, "tool_finished")
    assert (request.kind, request.subject) == ("edit", "a, b, new/deep/b, c, d")
    assert "--- a/b\n+++ b/new/deep/b\n" in request.diff
    assert "--- a/c\n+++ /dev/null\n@@ -1,2 +0,0 @@\n-c1\n-c2\n" in request.diff
    assert finished.text == "Updated a.\nMoved b to new/deep/b.\nDeleted c.\nAdded d."
    assert set(events[-1].result.changed) == {"a", "b", "c", "d", "new/deep/b"}
    assert cli("undo").returncode == 0
    assert tree(workspace) == files


def test_the_terminal_names_each_file(soba, server, files, patching):
    configure(**patching)
    move = patch("*** Update File: a\n*** Move to: e")
    server.play(patch(*EVERY_KIND), move, patch("*** Delete File: d"), "Done.")
    shown = cli("Do it").stderr
    assert "--- a/a\n  +++ b/e\n" in shown and "--- a/d\n  +++ /dev/null\n" in shown
    assert "apply_patch a, b, new/deep/b, c, d" in shown and "+++ b/a\n" in shown


def test_it_takes_the_place_of_edit_only_if_the_model_says_so(soba, server, patching):
    def offered(**options):
        soba.run("Done.", **options)
        names = {tool["function"]["name"] for tool in server.requests[-1]["tools"]}
        return names & {"edit", "apply_patch"}

    def edit(path: str) -> str:
        """The app's own."""
        return path

    assert offered() == {"edit"}
    assert offered(overrides=patching) == {"apply_patch"}
    assert offered(overrides=patching | {"permissions": "read-only"}) == set()
    assert offered(overrides=patching, tools=[edit]) == {"edit"}


CLASSES = b"class A:\n    def f():\n        x\nclass B:\n    def f():\n        x\n"
APPLIED = [
    (BOM_UTF8 + b"a\r\nb\r\n", "-a\n+x\n+y", BOM_UTF8 + b"x\r\ny\r\nb\r\n"),
    (b"a\nb", " a\n-b\n+c\n\\ No newline at end of file", b"a\nc"),
    (b"a\r\nb", " b\n+c", b"a\r\nb\r\nc"),
    (b"", "@@\n+a", b"a\n"),
    (b"a\n", "@@\n-a", b""),
    (b"a\n\nb\n", "@@\n\n+x", b"a\n\nx\nb\n"),
    (b"caf\xe9\na=1\n", "-a=1\n+a=2", b"caf\xe9\na=2\n"),
    (b"a  \n\nb\n", " a\n\n-b\n+c\n\n", b"a  \n\nc\n"),
    (b"x\ny\nx\n", "-x\n+z\n*** End of File", b"x\ny\nz\n"),
    (b"x\ny\nx\n", "@@\n-x\n+1\n@@\n-x\n+2", b"1\ny\n2\n"),
    (b"a\nb\nc\n", "@@\n-c\n+3\n@@\n-a\n+1", b"1\nb\n3\n"),
    (b"a\nb\nc\n", "@@\n-a\n+1\n b\n@@\n b\n-c\n+3", b"1\nb\n3\n"),
    (b"a\nb\n", "@@ -1,2 +1,2 @@\n a\n-b\n+c", b"a\nc\n"),
    (b"a\nb\n", "@@ a\n+new", b"a\nnew\nb\n"),
    (b"a\nb\n", "@@ misquoted\n-b\n+c", b"a\nc\n"),
    (b"x\nB\nx \n", "@@ B\n-x\n+y", b"x\nB\ny\n"),
    (b"@old\ndef f\n", "@@ def f\n-@old\n+@new\n def f", b"@new\ndef f\n"),
    (b"", "@@ -0,0 +1 @@\n+a", b"a\n"),
    (b"ab\nb\n", "-b\n+c", b"ab\nc\n"),
    (b"EOF\n*** End Patch\n", " EOF\n-*** End Patch\n+x", b"EOF\nx\n"),
    (CLASSES, "@@ class B:\n@@ def f():\n-        x\n+        y", CLASSES[:-2] + b"y\n"),
    (CLASSES, "@@ class A\n-        x\n+        y", CLASSES.replace(b"x", b"y", 1)),
    (CLASSES, "@@\n class B:\n@@\n-        x\n+        y", CLASSES[:-2] + b"y\n"),
]


def test_hunks_go_where_they_are_meant_and_keep_every_other_byte(soba, workspace, patching):
    for number, (before, _, _) in enumerate(APPLIED):
        (workspace / str(number)).write_bytes(before)
    parts = (f"*** Update File: {n}\n{case[1]}" for n, case in enumerate(APPLIED))
    [result] = soba.use(patch(*parts), overrides=patching)
    after = [(workspace / str(number)).read_bytes() for number in range(len(APPLIED))]
    assert after == [case[2] for case in APPLIED], result


REFUSED = {
    "*** Update File: classes\n-        x\n+        y": "several places in classes (lines 3, 6)",
    "*** Update File: classes\n@@ def f():\n-        x\n+        y": "several places",
    "*** Update File: classes\n class A:\n-  def f():\n+  def g():": "indents with 4 spaces",
    "*** Update File: b\n@@\n-b1\n+x\n@@\n-b1\n+y": "overlaps",
    "*** Update File: b\n@@ nowhere\n+x": "after its `@@`",
    "*** Update File: b\n@@ b2\n-b1\n+x": "only above its `@@` line",
    "*** Update File: b\n@@ -1,0 +2 @@\n+x": "Line numbers are not used",
    "*** Update File: b\n b1": "no line that starts with",
    "*** Update File: b\nb1\n+x": "Line 6 of the patch, `b1`",
    "*** Update File: missing\n+x": "does not exist",
    "*** Delete File: missing": "does not exist",
    "*** Delete File: b\n*** Update File: b\n+x": "deleted or moved earlier",
    "*** Delete File: folder": "is a folder",
    "*** Delete File: link": "symbolic link",
    "*** Update File: link\n*** Move to: other": "symbolic link",
    "*** Update File: b\n*** Move to: c": "already exists",
    "*** Update File: b\n*** Move to: ../outside": "outside the workspace",
    "*** Add File: .git/hooks/pre-commit\n+x": "read-only",
    "*** Add File: c\n+unread": "have not read",
    "*** Add File: e\nx": "starts with `+`",
    "*** Add File: x/y/e\n+x\n*** Add File: x/y/e/f\n+x": "not a folder",
    "*** Update File: latin\n-a\n+é": "mix encodings",
    "*** Update File: binary\n+x": "binary",
}


def test_any_refusal_changes_nothing(soba, workspace, files, patching):
    (workspace / "classes").write_bytes(CLASSES)
    (workspace / "latin").write_bytes(b"\xe9\na\n")
    (workspace / "binary").write_bytes(b"\0\n")
    (workspace / "link").symlink_to("c")
    (workspace / "folder").mkdir()
    before = tree(workspace)
    calls = [patch("*** Update File: a\n-a1\n+A1", part) for part in REFUSED]
    cut = call("apply_patch", patch="*** Begin Patch\n*** Delete File: a")
    *results, cut_short = soba.use([*calls, cut], overrides=patching)
    for result, cause in zip(results, REFUSED.values(), strict=True):
        assert cause in result
    assert "ends with `*** End Patch`" in cut_short
    assert tree(workspace) == before


def test_later_parts_see_earlier_ones(soba, workspace, files, patching):
    move = "*** Update File: {}\n*** Move to: {}".format
    swap = patch(move("a", "t"), move("b", "a"), move("t", "b"), "*** Update File: b\n-a2")
    wrapped = "apply_patch <<'EOF'\r\n*** Begin Patch\r\n*** Delete File: c\r\n*** Add File: c\r\n"
    again = call("apply_patch", input=f"{wrapped}+new\r\n*** End Patch\r\nEOF\r\n")
    soba.use([swap, again], overrides=patching)
    assert tree(workspace) == {"a": b"b1\nb2\n", "b": b"a1\n", "c": b"new\n"}
    assert [os.stat(name).st_mode & 0o100 for name in "ab"] == [0o100, 0]


def test_a_failed_write_puts_back_the_files_before_it(server, workspace, files, patching):
    configure(**patching)
    (workspace / "large").write_text("x\n" * 200_000)
    before = tree(workspace)
    server.play(patch(*EVERY_KIND, "*** Update File: large\n@@\n+y"), "Done.")
    cli("Do it", **full_disk(300_000))
    assert "Nothing was changed" in server.tool_results()[0]
    assert tree(workspace) == before


def test_nothing_is_applied_if_a_file_changes_during_approval(soba, workspace, files, patching):
    [result] = soba.use(
        patch(*EVERY_KIND),
        overrides=patching | {"permissions": "ask"},
        approve=lambda request: bool((workspace / "c").write_text("mine\n")),
    )
    assert "c changed while" in result
    assert tree(workspace) == files | {"c": b"mine\n"}


def test_a_masked_key_is_not_overwritten(soba, workspace, patching):
    (workspace / "env").write_text("KEY=sk-0123456789abcdefghij\n")
    [result] = soba.use(
        patch("*** Update File: env\n-KEY=[key hidden]\n+TOKEN=[key hidden]"),
        overrides=patching | {"apiKey": "sk-0123456789abcdefghij"},
    )
    assert "holds a key" in result and "sk-0123" in (workspace / "env").read_text()


LINES = st.lists(st.sampled_from(["a", "b", "c", "", " a", "é", "@@", "+d"]), max_size=16)


@settings(max_examples=12)
@given(batch=st.lists(st.tuples(LINES, LINES, st.integers(1, 3)), min_size=25, max_size=25))
@pytest.mark.slow
def test_a_diff_gives_its_result_or_is_refused_as_ambiguous(soba, workspace, patching, batch):
    def text(lines):
        return "".join(f"{line}\r\n" for line in ["start", *lines]).encode()

    batch, calls = [case for case in batch if case[0] != case[1]], []
    for number, (old, new, context) in enumerate(batch):
        (workspace / str(number)).write_bytes(text(old))
        diff = difflib.unified_diff(["start", *old], ["start", *new], lineterm="", n=context)
        calls.append(patch(f"*** Update File: {number}", *list(diff)[2:]))
    results = soba.use(calls, overrides=patching) if calls else []
    for number, ((old, new, _), result) in enumerate(zip(batch, results, strict=True)):
        expected = old if "matches several places" in result else new
        assert (workspace / str(number)).read_bytes() == text(expected), result


def test_only_new_syntax_errors_are_reported_even_after_a_move(soba, workspace, patching):
    (workspace / "broken.py").write_text("x = (\n")
    [result] = soba.use(
        patch("*** Update File: broken.py\n*** Move to: moved.py", "*** Add File: a.json\n+{,}"),
        overrides=patching,
    )
    assert "a.json:1:2" in result and "moved.py:" not in result
