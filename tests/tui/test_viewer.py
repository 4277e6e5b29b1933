"""Ctrl-O, large pastes, and the rows of tool calls, in a pseudo-terminal."""

import re
import signal
from contextlib import ExitStack

import pytest

from support.command import configure, defining
from support.full_screen import CTRL_O, LEFT, PAGE_DOWN, PAGE_UP, RIGHT, FullScreen
from support.screen import ESC, UP
from support.script import bash, call
from support.subagents import is_child, prompt_of, task

KEY = "sk-test-0123456789abcdefghij"
WAIT = "until test -e go; do sleep 0.02; done"

pytestmark = pytest.mark.slow


@pytest.fixture
def start(server):
    configure(**defining(server.provider()))
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(FullScreen(*arguments, **options))


def numbered(word, count):
    return "".join(f"{word} {n}\n" for n in range(1, count + 1))


def test_every_kind_of_cut_text_opens_and_the_scrollback_stays(start, server, workspace):
    (workspace / "notes").write_text(numbered("note", 90))
    server.play(
        bash("seq 60"),
        call("read", path="notes", offset=11, limit=20),
        call("search", pattern="note 8"),
        call("write", path="new", content=numbered("added", 40)),
        bash(f"true {'word ' * 100}finale"),
        "Done.",
    )
    ui = start("-i", "Work").until("Done.").until("Changed: new").idle()
    before = ui.text
    for row in (
        "● bash seq 60\n  … more lines: 55 · Ctrl-O opens it\n  56\n",
        "● read notes  lines 11-30 of 90\n● search note 8  11 matches\n",
        "  +added 15\n  … more lines: 25 · Ctrl-O opens it\n",
        "  … Ctrl-O opens it in full\n",
    ):
        assert row in before
    ui.view(r"5/5  bash true[\s\S]*finale")
    ui.press(LEFT + "G").until(r"4/5  write new +lines 22-43 of 43[\s\S]*\+added 40")
    ui.press(LEFT).until("notes\n.*8:note 8").press(LEFT).until(r"note 11\n[\s\S]*note 30")
    ui.press("\tg\r").until("1/5  bash seq 60 +lines 1-22 of 60").press(" ").until("lines 23-44")
    ui.press("/7\r").until("n N next").press("nnn").until("lines 39-60").press("n").until(
        "lines 1-"
    )
    ui.press("/absent\r").until("Not found").press(RIGHT).until("2/5")
    assert ui.leave().text == before


def test_output_that_the_model_got_only_part_of_is_whole_and_masked(
    start, server, workspace, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (workspace / "secret").write_text(f"is {KEY}\n")
    server.play(
        bash("seq 50000; cat secret; seq 50000; exit 3"), bash("rm $TMPDIR/output-*"), "Ok."
    )
    ui = start("-i", "Work").until("Ok.").idle()
    assert "bytes cut" in server.tool_results()[0] and "hidden" not in server.tool_results()[0]
    assert "more lines: 99997 ·" in ui.text and "50000\n  [Exit code 3.]" in ui.text
    ui.view("of 100002").press("/is \r").until(r"50000\nis \[key hidden\]\n1\n")
    assert KEY not in ui.raw


def test_a_run_goes_on_behind_the_viewer_and_a_question_waits(start, server, workspace):
    content = numbered("added", 50) + "\x1b[2J\x1b]0;title\x07\n"
    server.play(bash(f"seq 40; {WAIT}; echo last"), call("write", path="a", content=content), "Ok.")
    ui = start("--permissions", "ask", "-i", "Work").answer("y")
    ui.until(r"bash seq 40.*Esc cancels\n  37\n  38\n  39\n  40\n.*Ctrl-O all output")
    ui.view("lines 19-40 of 40")
    rung = ui.raw.count("\a")
    (workspace / "go").touch()
    ui.until("40\nlast").until("A question is waiting").press("y\r")
    ui.leave().until(r"Ctrl-O opens it in full\nAllow this")
    assert not (workspace / "a").exists() and ui.raw.count("\a") == rung + 1
    assert ui.text.count("● bash seq 40") == 1
    ui.view("Asked to allow: a").press("G").until(re.escape(r"+\x1b[2J\x1b]0;title\x07"))
    ui.press(ESC).until(lambda: not ui.viewing).answer("y").until("Ok.")
    assert (workspace / "a").read_text() == content and "\x1b[2J" not in ui.raw


def test_a_cancelled_command_and_a_signal_in_the_viewer(start, server, workspace):
    server.play(bash("seq 100000; touch printed; sleep 100"))
    ui = start().idle().press(CTRL_O).until("nothing to open").enter("Work")
    ui.until((workspace / "printed").exists)
    ui.press(ESC).until(r"100000\n  \[Interrupted").until("Cancelled").idle().view("of 100001")
    ui.resize(10, 40)
    ui.until("lines 1-8 of").process.kill(signal.SIGTERM)
    assert ui.ended() == 0 and not ui.viewing and "soba -s " in ui.visible


def test_a_large_paste_is_seen_edited_sent_exactly_and_opened(start, server, monkeypatch):
    monkeypatch.setenv("EDITOR", "sed -i s/^.line.7$/seven/")
    server.play("Ok.", "Again.")
    text = "  /* é\n" + numbered("\tline", 4998) + "  end \\"
    ui = start().idle().paste(text.replace("\n", "\r"))
    ui.until(r"end \\\nLine 5000 of 5000 · 5\d{4} characters")
    assert "^I" not in ui.visible
    ui.view("not sent yet +lines 1-22 of 5000").leave().enter("").until("Ok.").idle()
    assert server.last["messages"][-1]["content"] == text
    assert "more lines: 4989 · Ctrl-O opens it" in ui.text
    ui.view("Your message: /").press("/line 2500\r").until("line 2501").leave()

    ui.press(UP).until("Line 5000 of").press(PAGE_UP * 2 + PAGE_DOWN + "\x05!").until("Line 4990 ")
    ui.press("\x07").until("Line 5000 of").press(" \r").until("Again.")
    edited = text.replace("line 4989", "line 4989!").replace("\tline 7\n", "seven\n") + " "
    assert server.last["messages"][-1]["content"] == edited


def test_a_paste_of_one_very_long_line_is_edited_in_place(start, server):
    server.play("Ok.")
    text = "".join(f"w{n} " for n in range(20_000)) + "end"
    ui = start().idle().paste(text).until(r"end\nLine 1 of 1 ").press("\x01start ")
    ui.until("› start w0 w1 ").press("\x05\x7f\r").until("Ok.")
    assert server.last["messages"][-1]["content"] == f"start {text[:-1]}"
    assert "Ctrl-O opens it in full" in ui.text
    ui.idle().view("Your message").press("G").until(r"9 ?\n? ?e\n?n\n")


def test_each_subagent_has_one_line_which_opens(start, server, workspace):
    def reply(body):
        if not is_child(body):
            return "All done."
        steps = [bash(f"echo found-{prompt_of(body)}"), bash(WAIT), "An answer."]
        return steps[len(server.wire.tool_results(body))]

    server.play([task(f"part{n}", "explore") for n in range(6)])
    server.otherwise = reply
    ui = start("-i", "Work")
    ui.until(lambda: ui.visible.count("2 calls · bash until") == 6)
    assert "found-" not in ui.text
    ui.view(r"task explore: (part\d)[\s\S]*● bash echo found-\1\n  │ found-\1")
    ui.leave()
    (workspace / "go").touch()
    ui.until("All done.").idle()
    assert "● task explore: part5  2 calls · Ctrl-O\n" in ui.text and "An answer." not in ui.text
    ui.view(r"found-part5[\s\S]*An answer")
