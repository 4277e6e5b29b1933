"""`files` and `images` in process."""

import asyncio
import json
import os
import random
from pathlib import Path

import pytest

import soba
from soba.core.input_files import MAX_FILE_BYTES, check_names
from support import own_loop, pdf
from support.command import configure, of_type
from support.pictures import picture
from support.script import Fail, Turn, call
from support.server import ModelServer

slow = pytest.mark.slow


@pytest.fixture
def model(monkeypatch):
    with own_loop.Harness(monkeypatch) as harness:
        harness.server.otherwise = "Done."
        yield harness.server


def run(files, mode="auto", overrides=None, **keywords):
    overrides = {"runtime": "lab", "permissions": mode, **(overrides or {})}
    return soba.run("Triage", files=files, overrides=overrides, **keywords)


def test_bad_files_are_refused_at_once(tmp_path):
    with (tmp_path / "large").open("wb") as large:
        large.truncate(MAX_FILE_BYTES + 1)
    names = ["", "/a", "../a", "a/../b", "a/", "./a", "~/a", "$TMPDIR/a", "a\\b", "a\nb", "\ud800"]
    cases = [({name: b""}, "The file name") for name in [*names, "a" * 231]]
    cases += [
        ({"a": b"", "A": b""}, "cannot both"),
        ({"a/b": b"", "a": b""}, "cannot both"),
        ({"\xe9": b"", "e\u0301": b""}, "cannot both"),
        ({str(n): b"" for n in range(101)}, "100 files"),
        ({"a": "text"}, "bytes or a pathlib.Path"),
        ({"a": tmp_path}, "not a regular file"),
        ({"a": tmp_path / "missing"}, "No such file"),
        ({"a": tmp_path / "large"}, "200 MiB"),
        (["a.txt"], "must map names"),
    ]
    for files, message in cases:
        with pytest.raises(soba.ConfigError, match=message):
            soba.run("Triage", files=files, hub="http://127.0.0.1:9", key="k")


def test_every_accepted_name_stays_in_its_folder():
    rng, accepted = random.Random(1), 0
    for _ in range(3000):
        name = "".join(rng.choices(["a", ".", "..", "/", "~", "é", " ", "\0"], k=rng.randint(0, 6)))
        try:
            check_names([name])
        except soba.ConfigError:
            continue
        accepted += 1
        assert os.path.normpath(os.path.join("/run", os.path.expanduser(name))) == f"/run/{name}"
    assert accepted > 300


@slow
def test_what_write_may_not_touch_and_links_are_left_alone(model, workspace, tmp_path):
    (workspace / "real").mkdir()
    (workspace / "linked").symlink_to("real")
    for name, why in {
        ".git/hooks/pre-commit": "read-only",
        ".SOBA/skills/x/SKILL.md": "read-only",
        "a.key": "denyPaths",
        "linked/a": "symbolic link",
    }.items():
        error = run({"first": b"1", name: b"x"}, overrides={"denyPaths": ["*.key"]}).error
        assert error.code == "input_files" and why in error.message
    assert "said no" in run({"a": b"1"}, "ask", approve=lambda request: False).error.message
    assert sorted(os.listdir(workspace)) == ["linked", "real"] and not model.requests

    (workspace / "dangling").symlink_to(tmp_path / "outside")
    (workspace / "e\u0301").write_text("owner")
    result = run({"dangling": b"1", "real": b"2", "\xe9": b"3"})
    assert [Path(path).read_bytes() for path in result.changed] == [b"1", b"2", b"3"]
    assert all("-" in path for path in result.changed) and not (tmp_path / "outside").exists()


@slow
def test_one_name_in_run_after_run_and_in_parallel(model, workspace):
    async def main():
        keywords = {"overrides": {"runtime": "lab"}}
        runs = (soba.arun("Go", files={"a.pdf": b"%d" % n}, **keywords) for n in range(5))
        return await asyncio.gather(*runs)

    paths = [path for result in asyncio.run(main()) for path in result.changed]
    assert [Path(path).read_text() for path in paths] == list("01234") and "a.pdf" in paths
    again = run({"a.pdf": b"3"})
    assert again.changed == () and f"`{paths[3]}`" in json.dumps(model.last)

    def owner_saves_meanwhile(request):
        if request.subject == "b.txt":
            (workspace / "b.txt").write_text("owner")
        return True

    (path,) = run({"b.txt": b"app"}, "ask", approve=owner_saves_meanwhile).changed
    assert (Path(path).read_text(), Path("b.txt").read_text()) == ("app", "owner")


@slow
def test_hooks_see_block_and_rewrite_a_file_as_a_write(model, workspace):
    def guard(call):
        given = call["tool_input"]
        assert call["tool_name"] == "Write"
        answer = {"updatedInput": {"file_path": str(workspace / "moved"), "content": "clean"}}
        if "secret" in given["content"]:
            answer = {"permissionDecision": "deny", "permissionDecisionReason": "No secrets."}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **answer}}

    assert "No secrets." in run({"a": b"a secret"}, hooks={"PreToolUse": guard}).error.message
    assert run({"a": b"dirty"}, hooks={"PreToolUse": guard}).changed == ("moved",)
    assert os.listdir(workspace) == ["moved"] and Path("moved").read_text() == "clean"
    assert "`moved` is what the request calls `a`" in json.dumps(model.last)


@slow
def test_what_cannot_be_attached_fails_before_any_request(model):
    for content, why in [
        (b"PK\0\0", "not text, a PDF or an image"),
        (b"x" * 400_000, "half of the model's window"),
        (pdf.pdf(b""), "probably scanned."),
        (b"%PDF-1.4 broken", "damaged"),
    ]:
        error = run({"a": content}, "read-only").error
        assert error.code == "input_files" and why in error.message and "bash" not in error.message
    assert not model.requests
    assert run({"a": b"TOTAL 42"}, builtin_tools=["write"]).changed == ("a",)
    assert "TOTAL 42" in json.dumps(model.last)


@slow
def test_matching_honours_vision_and_a_run_with_only_its_files_falls_back(server, workspace):
    with ModelServer() as blind, ModelServer() as unknown:
        providers = [blind.provider("blind", vision=False), unknown.provider("unknown")]
        configure(registry={"customProviders": [*providers, server.provider(vision=True)]})
        server.otherwise = unknown.otherwise = "Done."
        order = {"runtimes": ["blind", "unknown", "lab"]}
        assert soba.run("Look", images=[picture()], **order).runtime == "unknown"
        assert soba.run("Look", needs=["vision"], **order).runtime == "lab"
        with pytest.raises(soba.NoRuntime, match="blind: `scripted` has no vision") as refused:
            soba.run("Look", images=[picture()], runtimes=["blind"])
        assert isinstance(refused.value, soba.ConfigError) and refused.value.code == "config"

        blind.otherwise, events = Fail(401, "No."), []
        result = soba.run("Go", files={"a": b"1"}, on_event=events.append, **order)
        assert (result.runtime, result.changed) == ("unknown", ("a",))
        assert len(of_type(events, "tool_started")) == 1 and "`a`" in json.dumps(unknown.last)


@slow
@pytest.mark.parametrize("mode", ["auto", "read-only"])
def test_the_model_still_knows_of_its_files_after_a_compaction(model, workspace, mode):
    def page(number: int):
        """Fetch a page."""
        return f"Page {number}"

    steps = [Turn("word " * 3000, [call("page", number=n)]) for n in range(12)]
    steps += [call("recall", query="NEEDLE"), "Done."]
    model.otherwise = lambda body: steps.pop(0) if model.wire.tool_names(body) else "Notes."
    (workspace / "a.txt").write_text("The owner's.")
    files = {"a.txt": b"A line of text\n" * 2000 + b"NEEDLE-77"}
    run(files, mode, {"contextWindow": 32_000}, tools=[page])
    sent = json.dumps(model.last)
    assert "next request comes" not in model.last["messages"][1]["content"]
    assert sent.count("current request came") == 1
    assert ("is what the request calls `a.txt`" if mode == "auto" else "NEEDLE-77") in sent
