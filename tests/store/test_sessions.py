import asyncio
import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import soba as api
from support.command import events_of, full_disk, notices
from support.script import Turn, bash, call


def log_of(result):
    from pathlib import Path

    return Path.home() / f".soba/sessions/{result.session_id}.jsonl"


def said(server):
    return [message.get("content") for message in server.last["messages"][1:]]


def test_continue_takes_the_latest_session_of_this_workspace(soba, server, home):
    soba.run("Old.", prompt="old")
    soba.run("New.", prompt="new")
    soba.run("Elsewhere.", prompt="elsewhere", workspace=home)
    server.play("Went on.")
    assert soba("-c", "more").stdout == "Went on.\n"
    assert said(server) == ["new", "New.", "more"]


def test_a_resumed_session_extends_the_last_request_exactly(soba, server):
    first = soba.run(Turn("Hm.", [call("search")], "A thought"), "Done.")
    server.play("Again.")
    done = soba("--json", "-s", first.session_id.partition("-")[2][:6], "more")
    assert events_of(done)[-1]["result"]["session_id"] == first.session_id
    assert server.completions[-1].raw.startswith(server.completions[-2].raw.removesuffix(b"]}"))


@pytest.mark.parametrize("wanted", ["nope", "../config", "*", ""])
def test_an_unknown_session(soba, wanted):
    soba.run("Hi.")
    with pytest.raises(api.SessionError, match="There is no session"):
        soba.run(session=wanted)


def test_no_session_and_session_dir(soba, server, home):
    server.play("One.", "Two.")
    soba("--no-session", "task")
    assert not (home / ".soba/sessions").exists()
    soba("task", env={"SOBA_SESSION_DIR": "~/elsewhere"})
    assert len(list((home / "elsewhere").iterdir())) == 1


def test_a_call_that_was_running_at_a_kill_is_not_run_again(soba, server, workspace):
    server.play([bash("echo one >> log"), bash("echo two >> log; echo begun; sleep 100")], "Ok.")
    command = ["soba", *soba.flags, "--json", "task"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        while json.loads(process.stdout.readline())["type"] != "tool_output":
            pass
        process.kill()
    assert soba("-c", "go on").stdout == "Ok.\n"
    finished, open_call = server.tool_results()
    assert "Interrupted" in open_call and "Interrupted" not in finished
    assert (workspace / "log").read_text() == "one\ntwo\n"


def test_a_half_written_line_is_skipped_and_the_next_starts_afresh(soba, server):
    first = soba.run("First.", prompt="one")
    with log_of(first).open("ab") as log:
        log.write(b'{"type":"user","text":"half \xe4\xb8')
    soba.run("Second.", prompt="two", session=first.session_id)
    events = soba.events("Third.", prompt="three", session=first.session_id)
    assert "Skipped 1 line" in notices(events, "damaged_log")[0]
    assert said(server) == ["one", "First.", "two", "Second.", "three"]


@settings(max_examples=30)
@given(lost=st.sets(st.integers(0, 11), max_size=4))
@pytest.mark.slow
def test_whichever_lines_are_damaged_the_session_continues(soba, server, lost):
    first = soba.run([call("search"), call("search")], call("search"), "Done.")
    lines = log_of(first).read_bytes().splitlines()
    kept = [line[:20] if number in lost else line for number, line in enumerate(lines)]
    log_of(first).write_bytes(b"\n".join(kept))
    assert soba.run("Went on.", session=first.session_id).text == "Went on.", server.rejections


def test_one_process_holds_a_session(soba, server):
    async def main():
        async with api.open_session(**soba.options()) as session:
            await session.run("one")
            return soba("-c", "two")

    server.play("First.")
    done = asyncio.run(main())
    assert done.returncode == 2 and "open in another process" in done.stderr


def test_a_newer_format_is_refused_and_left_alone(soba):
    first = soba.run("Hi.")
    newer = log_of(first).read_text().replace('"version":1', '"version":2')
    log_of(first).write_text(newer)
    with pytest.raises(api.SessionError, match="newer Soba"):
        soba.run(session=first.session_id)
    assert log_of(first).read_text() == newer


def test_on_a_full_disk_the_answer_arrives_and_the_earlier_history_stays(soba, server):
    first = soba.run("First.", prompt="one")
    size = log_of(first).stat().st_size + 40
    server.play("The answer.")
    done = soba("-c", "two", **full_disk(size))
    assert (done.returncode, done.stdout) == (0, "The answer.\n")
    assert done.stderr.count("Cannot save the session") == 1
    soba.run("Third.", prompt="three", session=first.session_id)
    assert said(server) == ["one", "First.", "three"]


def test_what_could_not_be_saved_is_saved_once_it_can_be(soba, server, home):
    def make_room():
        (home / "blocked").unlink()

    (home / "blocked").touch()
    place = {"sessionDir": "~/blocked"}
    events = soba.events(
        call("make_room"), "First.", prompt="one", tools=[make_room], overrides=place
    )
    assert notices(events, "storage")
    soba.run("Second.", prompt="two", session=events[-1].result.session_id, overrides=place)
    assert said(server) == ["one", None, "null", "First.", "two"]


def test_a_file_that_changed_since_an_earlier_process_read_it_is_not_overwritten(soba, workspace):
    (workspace / "a").write_text("old")
    first = soba.run(call("read", path="a"), "Read.")
    (workspace / "a").write_text("the user's")
    results = soba.use(call("write", path="a", content="new"), session=first.session_id)
    assert "has changed" in results[-1] and (workspace / "a").read_text() == "the user's"


def test_the_workspace_cannot_be_the_session_folder(soba):
    done = soba("task", env={"SOBA_SESSION_DIR": "."})
    assert done.returncode == 2 and "Name a subfolder" in done.stderr
