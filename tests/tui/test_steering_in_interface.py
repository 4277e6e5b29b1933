"""Steering, follow-ups and `!!command` in the interface, driven through a pseudo-terminal."""

import json
import threading

import pytest

from support.full_screen import FullScreen
from support.prompt_commands import command
from support.screen import ESC, UP, Screen
from support.script import Fail, Turn, bash, call

SLOW = "echo begun$((1+1)); until test -e go; do sleep 0.02; done"
CTRL_T, CLEAR_LINE = "\x14", "\x15"


@pytest.fixture
def ui(soba):
    with Screen(*soba.flags, size=(40, 80)) as screen:
        yield screen.idle()


def said(server):
    return [message["content"] for message in server.last["messages"] if message["role"] == "user"]


@pytest.mark.slow
def test_a_message_stops_the_edit_behind_a_slow_command(ui, server, workspace):
    server.play([bash(SLOW), call("write", path="app.py", content="x")], "Left alone.")
    ui.enter("Work").until("begun2").until("steer the run · Ctrl-T queues")
    ui.enter("do NOT edit app.py").until("Next: do NOT").until("↑ withdraws")
    (workspace / "go").touch()
    ui.until("Left alone.").idle()
    assert "write app.py" in ui.text
    assert said(server) == ["Work", "do NOT edit app.py"] and not (workspace / "app.py").exists()


@pytest.mark.slow
def test_follow_ups_run_in_order_and_may_be_commands(ui, server, workspace):
    command(".claude/commands/fix.md", "EXPANDED $1")
    server.play([bash(SLOW), bash("touch made")], "One.", "Two.", "Three.", "Four.", "Five.")
    ui.enter("Work").until("begun2").press(f"second{CTRL_T}").until("After the run: second")
    ui.enter("/queue /fix it").press(f"!!echo OUT$((1+1)){CTRL_T}").paste("!touch pasted")
    ui.press(CTRL_T).enter("/queue /new").enter("/queue two\x1b\rlines").enter("/queue")
    ui.until("1 +After the run: second").until("6 +After the run: two lines")
    (workspace / "go").touch()
    ui.until("Five.").idle()
    last = [body["messages"][-1]["content"] for body in server.requests[2:]]
    assert [last[0], *last[2:]] == ["second", "!touch pasted", "two\nlines"]
    assert "EXPANDED it" in last[1] and "OUT2" in server.requests[4]["messages"][-2]["content"]
    assert said(server) == ["two\nlines"]
    assert sorted(path.name for path in workspace.glob("[a-z]*")) == ["go", "made"]


@pytest.mark.slow
def test_up_withdraws_the_latest_and_it_then_has_no_effect(ui, server, workspace):
    command(".claude/commands/calm.md", "---\ndisallowed-tools: Bash\n---\nEXPANDED")
    server.play([bash(SLOW), bash("touch made")], "Done.")
    ui.enter("Work").until("begun2").enter("first").press(f"later{CTRL_T}")
    ui.until("After the run: later").enter("/calm").until("Next: /calm")
    ui.press(f"last{CTRL_T}").until("After the run: last")
    ui.enter("/queue --withdraw 9").until("Choose one of: 1, 2, 3, 4")
    ui.enter("/queue --withdraw 1")
    for text in ("first", "last", "/calm", "later"):
        ui.until(lambda text=text: ui.cursor[0] == f"› {text}").press(CLEAR_LINE + UP)
    ui.until(lambda: ui.cursor[0] == "› /queue --withdraw 1")  # the history, as nothing is left
    (workspace / "go").touch()
    ui.until("Done.").idle()
    assert said(server) == ["Work"] and (workspace / "made").exists()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["cancel", "failure", "limit"])
def test_follow_ups_return_to_the_input_unless_the_run_completes(soba, server, workspace, ending):
    server.play(bash(SLOW), Fail(400, "No.") if ending == "failure" else bash("true"))
    with Screen(*soba.flags, "--max-turns", "2", "-i", "Work") as ui:
        ui.until("begun2").press(f"one{CTRL_T}two{CTRL_T}typing").until("the run: two")
        ui.press(ESC) if ending == "cancel" else (workspace / "go").touch()
        ui.until("› one\n  two\n  typing\n").idle()
        assert "After the run" not in ui.visible and said(server) == ["Work"]


@pytest.mark.slow
def test_a_follow_up_that_fails_returns_with_those_behind_it(ui, server, workspace):
    server.play(bash(SLOW), "Done.")
    ui.enter("Work").until("begun2").enter("/queue !ls").until("press Ctrl-T")
    ui.press(f"{CLEAR_LINE}/nope{CTRL_T}next{CTRL_T}").until("the run: next")
    (workspace / "go").touch()
    ui.until("no command /nope").until("› /nope\n  next\n").idle()
    ui.press("\x03").until("Describe a task")
    server.play(bash("until test -e on; do sleep 0.02; done"), "Again.")
    ui.enter("Work").until("Type to steer")
    ui.press(f"!echo nap$((1+1)); exec sleep 100{CTRL_T}kept{CTRL_T}").until("the run: kept")
    (workspace / "on").touch()
    ui.until("nap2").press("\x03")
    ui.until("exit 130").until("› kept\n").idle()
    assert said(server) == ["Work", "Work"]


@pytest.mark.slow
def test_follow_ups_wait_for_a_plan_and_return_if_it_is_dismissed(soba, server):
    queued = threading.Event()
    server.play(lambda body: queued.wait(20) and "The plan.")
    with Screen(*soba.flags, "--plan", "-i", "Work") as ui:
        ui.until("Type to steer").press(f"commit it{CTRL_T}").until("After the run: commit it")
        queued.set()
        ui.until("Carry out this plan|› commit it").press(ESC).until("› commit it\n").idle()
    assert len(server.requests) == 1


@pytest.mark.slow
def test_a_shared_command_reaches_the_model_and_a_private_one_does_not(ui, server):
    server.play("Seen.", Turn("Waiting", ending="hang"))
    ui.enter("!!").until("Type a command after").enter("!echo PRIVATE").until("exit 0").idle()
    ui.enter("!!printf 'name? '; read name; echo \"hi $name\" >&2; exit 3").until(r"(?m)^name\?")
    ui.enter("there").until(r"hi there\s+exit 3 · the model gets the output with your next").idle()
    ui.enter("!!echo nap$((1+1)); exec sleep 100").until("nap2").press("\x03").until("exit 130")
    # What is left in the background holds the pipe, and neither blocks nor dies of it.
    left = "(until test -e go; do sleep 0.02; done; echo LATE$((1+1)); touch lived) &"
    ui.idle().enter(f"!!{left}").until("exit 0 · ").idle()
    ui.enter("!touch go; until test -e lived; do sleep 0.02; done; exit 7")
    ui.until(r"(?m)^exit 7").idle()  # not the echo of the command
    assert not server.requests
    ui.paste("!!touch pasted").press("\r").until("Seen.").idle()
    first, second, third, task = said(server)
    assert "code 3" in first and "name? hi there" in first and "nap2" in second
    assert "printed nothing" in third and task == "!!touch pasted"
    assert "PRIVATE" not in json.dumps(server.last)
    ui.enter("More").until("Waiting").enter("!!echo now").until("output at its next turn")


@pytest.mark.slow
def test_compact_takes_a_focus(ui, server):
    server.play("Long. " * 2000, "Short.", "The notes.")
    ui.enter("One").until("Long").idle().enter("Two").until("Short.").idle()
    ui.press("/compact the error ").paste("Traceback\n  line 1").enter("").until("Compacted from")
    assert server.last["messages"][0]["content"].endswith("\nthe error Traceback\n  line 1")


@pytest.mark.slow
def test_messages_during_a_compaction_are_shown_and_steer_the_next_run(ui, server, workspace):
    typed = threading.Event()
    server.play("Long. " * 2000, "Short.", Turn(ending="hang"))
    ui.enter("One").until("Long").idle().enter("Two").until("Short.").idle()
    ui.enter("/compact").until(lambda: len(server.requests) == 3).enter("one").enter("two")
    ui.until("Next: one\nNext: two").press(ESC).until("› one\n  two\n").idle()

    def reply(body):
        return "Done." if "do NOT" in json.dumps(body) else call("write", path="a", content="")

    server.play(lambda body: typed.wait(20) and "The notes.", reply, reply)
    ui.press("\x03").enter("/compact").until("Compacting").enter("fix it").enter("do NOT write")
    ui.enter("oops").until("Next: oops").press(UP).until("› oops")
    typed.set()
    ui.until("Done.").idle()
    assert said(server)[-2:] == ["fix it", "do NOT write"] and not (workspace / "a").exists()


@pytest.mark.slow
def test_ctrl_t_swaps_characters_unless_the_input_was_begun_during_a_run(ui, server, workspace):
    server.play(bash(SLOW), "One.", "Two.")
    ui.press(f"fix teh{CTRL_T}").until("› fix the").enter("").until("begun2")
    ui.press("nex").until("› nex")
    (workspace / "go").touch()
    ui.until("One.").idle().press(f"t{CTRL_T}").until("Two.").idle()
    ui.press(f"ab{CTRL_T}").until("› ba").press("\x03").paste("cd").press(CTRL_T).until("› dc")
    assert said(server) == ["fix the", "next"]


@pytest.mark.slow
def test_a_resumed_session_tells_a_skipped_call_from_one_that_ran(soba, server, workspace):
    server.play([bash(SLOW), call("write", path="app.py", content="x")])
    with Screen(*soba.flags, "--max-turns", "1", "-i", "Work") as ui:
        ui.until("begun2").enter("Stop").until("Next: Stop")
        (workspace / "go").touch()
        ui.until("limit of 1 turn").idle()
    with FullScreen(*soba.flags, "-c") as ui:
        ui.until("○ write app.py  skipped").idle().view("○ write app.py\n")
