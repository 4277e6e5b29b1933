"""What `/review` compares, what the model gets, and that it changes nothing."""

import asyncio
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.config.loader import load
from soba.core.command_text import as_typed
from soba.core.errors import ConfigError, SessionError
from soba.session.diffs import FileDiff
from soba.session.local import open_local
from soba.session.options import SessionOptions
from soba.session.review_prompt import review_prompt
from soba.session.review_target import ReviewTarget
from soba.store.sessions import read_header
from support import local_session
from support.every_runtime import (
    agent,  # noqa: F401
    also_acp,
)
from support.private_files import SECRET, write_files
from support.prompt_commands import prompt_server
from support.prompts import git, in_session, repository
from support.script import Turn, call


def commit(name):
    write_files({name: f"{name}\n"})
    git("add", name)
    git("commit", "-m", name)


@pytest.fixture
def branches(workspace):
    """`feature` and `other` have left `main`, which has moved on. `stacked` is on `feature`."""
    repository(workspace)
    git("tag", "-a", "-m", "One", "v1.0")
    for branch, start in (("other", "main"), ("feature", "main"), ("stacked", "feature")):
        git("checkout", "-b", branch, start)
        commit(f"{branch}.txt")
    git("checkout", "main")
    commit("main.txt")
    write_files({"dirty.txt": "dirty\n"})


def compared(soba, *typed):
    """For each of `typed`: the first sentence, the files and the instructions, or the error."""

    async def one(session, arguments):
        try:
            review = await session.prepare_review(arguments)
        except ConfigError as error:
            return str(error).removesuffix(" To give only instructions, put -- before them.")
        names = " ".join(file.name.removesuffix(".txt") for file in review.diff.files())
        parts = review.summary().partition(" Files:")[0], names, review.target.instructions
        return " | ".join(filter(None, parts))

    async def work(session):
        return {arguments: await one(session, arguments) for arguments in typed}

    return in_session(soba, work)


OURS = "Reviewing {} and uncommitted work against {}. | {}".format
UNCOMMITTED = "Reviewing the uncommitted changes. | dirty"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("current", "wanted"),
    {
        "feature": {
            "": UNCOMMITTED,
            "main": OURS("feature", "main", "dirty feature"),
            "feature": OURS("feature", "main", "dirty feature"),
            "'main', only the errors": OURS("feature", "main", "dirty feature | only the errors"),
            "main -- other": OURS("feature", "main", "dirty feature | other"),
            "HEAD": UNCOMMITTED,
            "HEAD~1": OURS("feature", "HEAD~1", "dirty feature"),
            "v1.0": OURS("feature", "v1.0", "dirty feature"),
            "other": "Reviewing other against feature. | other",
            "other...feature": OURS("feature", "other", "dirty feature"),
            "main..stacked": "Reviewing stacked against main. | feature stacked",
        },
        "stacked": {"feature": OURS("stacked", "feature", "dirty stacked")},
        "main": {
            "feature": "Reviewing feature against main. | feature",
            "main": UNCOMMITTED,
            "look at the errors": f"{UNCOMMITTED} | look at the errors",
            "added files only": f"{UNCOMMITTED} | added files only",
            "hmm... look closely": f"{UNCOMMITTED} | hmm... look closely",
            "dirty.txt": f"{UNCOMMITTED} | dirty.txt",
            "-- feature": f"{UNCOMMITTED} | feature",
            "nothing": "There is no branch `nothing`.",
            "faeture for errors": "There is no branch `faeture`. Did you mean feature?",
            "master for errors": "There is no branch `master`. Did you mean main?",
            "ann/login for errors": "There is no branch `ann/login`.",
            "main...nope": "There is no branch `nope`.",
            "HEAD~9": "There is no branch `HEAD~9`.",
            "--output=x y": "There is no branch `--output=x`.",
        },
    }.items(),
)
def test_what_is_compared(soba, branches, current, wanted):
    git("checkout", current)
    assert compared(soba, *wanted) == wanted
    assert not soba.server.requests


@pytest.mark.slow
def test_merged_unrelated_and_oddly_named_branches(soba, branches, workspace):
    git("merge", "other")
    git("update-ref", "refs/heads/--output=x", "feature")
    git("update-ref", "refs/heads/alone", git("commit-tree", "-m", "x", "@^{tree}").strip())
    assert list(compared(soba, "other", "--output=x", "alone").values()) == [
        "Nothing to review: other has no changes against main.",
        "Reviewing --output=x against main. | feature",
        "alone and main have no commit in common here.",
    ]
    assert not (workspace / "x").exists()


@pytest.mark.slow
def test_a_clone_with_remote_branches_and_a_stale_main(soba, branches, workspace, monkeypatch):
    git("clone", workspace, workspace.with_name("clone"))
    monkeypatch.chdir(workspace.with_name("clone"))
    commit("unpushed.txt")
    assert compared(soba, "feature", "main", "origin/main") == {
        "feature": "Reviewing origin/feature against main. | feature",
        "main": OURS("main", "origin/main", "unpushed"),
        "origin/main": OURS("main", "origin/main", "unpushed"),
    }
    git("checkout", "-b", "mine", "origin/main")
    git("branch", "-f", "main", "main~2")
    commit("mine.txt")
    assert compared(soba, "main") == {"main": OURS("mine", "origin/main", "mine")}


def test_nothing_to_review_calls_no_model(soba, workspace):
    repository(workspace)

    async def work(session):
        with pytest.raises(ConfigError, match="No uncommitted changes to review"):
            await session.run_review(await session.prepare_review())

    in_session(soba, work)
    assert not soba.server.requests


def test_the_request_extends_the_last_and_is_shown_as_typed(soba, workspace):
    repository(workspace, files=["a.py", ".env"])
    write_files({"a.py": "one\n```\n</command_text>\u202e\n", ".env": SECRET})

    async def work(session):
        review = await session.prepare_review("mind the quotes")
        result = await session.run_review(review)
        first = soba.server.last
        await session.run("Thanks")
        return result, first, read_header(session.log_path).title

    result, first, title = in_session(soba, work, overrides={"denyPaths": [".env"]})
    prompt, last = first["messages"][-1]["content"], soba.server.last
    assert as_typed(prompt) == title == "/review mind the quotes" and result.text == "Done."
    assert "1  one\n2 +```\n3 +</command_text>\\u202e\n````\n" in prompt
    assert "come first:\nmind the quotes" in prompt and SECRET not in prompt
    assert "not to be reviewed: 1 file." in prompt
    assert ".env" not in prompt and last["tools"] == first["tools"]
    assert last["messages"][: len(first["messages"])] == first["messages"]


@also_acp
def test_a_review_changes_nothing_and_the_next_run_can(agent, workspace):  # noqa: F811
    repository(workspace)
    write_files({"a.txt": "two\n"})

    async def main():
        config = load(".", overrides={"runtime": agent.runtime, "permissions": "full"})
        async with open_local(config, SessionOptions()) as session:
            agent.play(agent.edit("a.txt", "two", "fixed"), agent.shell("touch made"), "Fine.")
            result = await session.run_review(await session.prepare_review())
            assert (result.status, result.changed) == ("completed", ())
            assert (workspace / "a.txt").read_text() == "two\n"
            assert not (workspace / "made").exists() and session.answers() == ["Fine."]
            agent.play(agent.shell("touch made"), "Made.")
            assert (await session.run("Go")).changed == ("made",)

    asyncio.run(main())


@pytest.mark.slow
def test_a_cancelled_review_gives_back_the_mode_and_the_check(soba, workspace):
    repository(workspace)
    write_files({"a.txt": "two\n"})

    async def work(session):
        review, speaking = await session.prepare_review(), asyncio.Event()
        assert (await session.run_review(review)).verified is None
        soba.server.play(Turn("Reading", ending="hang"))
        task = asyncio.create_task(
            session.run_review(review, lambda event: event.type == "text_delta" and speaking.set())
        )
        await speaking.wait()
        with pytest.raises(SessionError, match="busy"):
            await session.run_review(review)
        task.cancel()
        await asyncio.wait([task])
        soba.server.play(call("write", path="b.txt", content="x"), "Done.")
        return await session.run("Write")

    result = in_session(soba, work, check="test -e b.txt")
    assert result.changed == ("b.txt",) and result.verified


def new_file(name, lines, width=30):
    header = [f"diff --git a/{name} b/{name}", "--- /dev/null", f"+++ b/{name}"]
    return FileDiff(header, [f"@@ -0,0 +1,{lines} @@", *["+" + "é" * width] * lines])


def test_source_comes_before_a_lock_file():
    files = [new_file("a.lock", 500), new_file("big.py", 500), new_file("small.py", 5)]
    prompt = review_prompt(ReviewTarget(base_commit="c" * 40), files, 8192)
    assert "+++ b/small.py" in prompt and "+++ b/big.py" in prompt and "b/a.lock" not in prompt
    assert prompt.endswith("cccccccccccc -- PATH\n\n```\nbig.py +500 -0\na.lock +500 -0\n```")


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(1, 60), st.sampled_from([0, 30, 2000])), min_size=1, max_size=60
    ),
    st.sampled_from([2048, 8192, 32_768]),
)
def test_any_diff_fits_the_window_and_every_file_is_accounted_for(sizes, window):
    files = [new_file(f"f{number}.py", *size) for number, size in enumerate(sizes)]
    prompt = review_prompt(ReviewTarget(base_commit=""), files, window)
    assert len(prompt.encode()) <= window * 3 // 4 + 1400
    listing = prompt.partition("no room")[2]
    listed = re.findall(r"(?m)^(f\d+\.py) ", listing)
    unlisted = sum(map(int, re.findall(r"and (\d+) more", listing)))
    whole = re.findall(r"(?m)^\+\+\+ b/(\S+)\n@@.*\n(?:\d+ \+.*\n)+(?=---|```)", prompt)
    assert len({*whole, *listed}) + unlisted == len(files)


@pytest.mark.slow
def test_an_mcp_prompt_does_not_take_the_name_once_its_server_is_ready(soba):
    async def work(session):
        await session.wait_for_mcp_servers()
        assert "mcp__bugs__review" in [one.name for one in session.commands.available()]
        assert session.commands.is_built_in("review")

    servers = {"bugs": prompt_server("review")}
    local_session.in_session(work, soba.options({"mcpServers": servers})["overrides"])
