"""The interactive interface, driven through a pseudo-terminal."""

import re
import signal
import threading
from pathlib import Path

import pytest
from babel.messages import extract, mofile, pofile

import soba as api
from soba.core import formatting
from soba.session import review, rewind_result, setup_report
from support.command import configure, defining
from support.long_session import is_summary
from support.screen import DOWN, ESC, F2, F4, SHIFT_TAB, UP, Screen
from support.script import Fail, Turn, bash, call
from support.server import ModelServer

EFFORTS = {"control": "effort", "supportedEfforts": ["low", "high"]}
ANSWER = """\
# Done

It is **fixed**, see `calc.py` and [the notes](https://example.com/notes).

- one
- two

```python
def add(a, b):
    return a + b
```

| Case | Result |
|---|---|
| 2 + 3 | 5 |
"""


@pytest.fixture
def open_screen(server):
    configure(**defining(server.provider(reasoning=EFFORTS, pricing={"input": 1, "output": 1})))
    screens = []

    def start(*arguments, **options):
        screens.append(Screen(*arguments, **options))
        return screens[-1]

    yield start
    for screen in screens:
        screen.__exit__()


@pytest.fixture
def ui(open_screen):
    return open_screen().idle()


def said(server):
    return [message["content"] for message in server.last["messages"] if message["role"] == "user"]


def test_a_task_from_start_to_undo(ui, server, workspace):
    (workspace / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    server.play(
        Turn(reasoning="The sign is wrong.", calls=[call("plan", steps=["Fix the sign"])]),
        call("edit", path="calc.py", old="a - b", new="a + b"),
        bash("sh -c 'echo 1 passed'"),
        Turn(ANSWER, input_tokens=50_000),
    )
    ui.enter("Fix add").until("Checked: sh -c 'echo 1 passed'").idle()
    for shown in (
        *("› Fix add", "The sign is wrong.", "○ Fix the sign", "● edit calc.py  +1 -1"),
        *("+    return a + b", "  1 passed", "It is fixed, see calc.py", "• two"),
        *("(https://example.com/notes)", "Changed: calc.py"),
    ):
        assert ui.text.count(shown) == 1, shown
    assert re.search(r"2 \+ 3 +5", ui.text) and "```" not in ui.text
    assert re.fullmatch(r"lab/scripted · .*default · 50.\dk/184k.* · \$0.05\d+ · auto", ui.status)
    assert "\x1b[?1049h" not in ui.raw and "\x1b[2J" not in ui.raw

    ui.enter("/diff").until(r"\+\+\+ b/calc.py").idle()
    ui.enter("/undo").until("Restored: calc.py")
    assert "a - b" in (workspace / "calc.py").read_text()
    assert ui.press("\x04").ended() == 0 and "soba -s " in ui.visible


@pytest.mark.slow
def test_a_tall_answer_is_printed_once_and_the_live_area_stays_small(ui, server):
    server.play(
        Turn("".join(f"Line number {n}.\n" for n in range(300)) + "tail " * 200, ending="hang")
    )
    ui.enter("Talk").until("tail tail").until(r"Line number 299\.[\s\S]*tail tail")
    assert [ui.text.count(f"Line number {n}.") for n in range(300)] == [1] * 300
    ui.press("w").until("› w").press("\x7f").until("Type to steer")
    assert max(int(rows or 1) for rows in re.findall(r"\x1b\[(\d*)A", ui.raw)) < 8
    before = len(ui.raw)
    ui.resize(30, 60)
    ui.press("x").until("› x")
    assert "Line number" not in ui.raw[before:] and len(ui.status) < 60
    ui.resize(30, 30)
    ui.press("y").until("› xy").until(lambda: ui.status == "lab/scripted · auto")


@pytest.mark.slow
def test_approvals(open_screen, server, workspace):
    server.play(
        bash("touch one\x1b[8m"),
        *(call("write", path=n, content=f"new {n}") for n in "axbc"),
        "Done.",
    )
    ui = open_screen("--permissions", "ask", "-i", "Work")
    ui.until(r"touch one\\x1b\[8m").until("Allow this").press("\r").answer("n").until("Why not")
    ui.enter("too risky").until(r"\+new a[\s\S]*Allow this").answer("Yes")
    ui.until(r"\+new x[\s\S]*Allow this").enter("y").answer("actually stop")
    ui.until(r"\+new b[\s\S]*Allow this").answer("a").until("Done.")
    assert "The user said: actually stop" in server.tool_results()[2]
    assert "too risky" in server.tool_results()[0] and "\a" in ui.raw
    assert sorted(path.name for path in workspace.iterdir()) == ["a", "b", "c"]


@pytest.mark.slow
def test_backing_out_does_nothing(open_screen, server, workspace):
    server.play(call("write", path="theirs", content=""))
    server.play("Done.", [bash("touch one"), bash("touch two")])
    api.run("Old task")
    ui = open_screen("--permissions", "ask", "-r", "Work").until("Old task").press(ESC)
    ui.until("› Work").idle()
    assert len(server.requests) == 2
    ui.press("\r").until("Allow this").enter("/config permissions").until(r'"ask" +\(flag\)')
    ui.answer("no").until("Why not").press(ESC).until("Cancelled").idle()
    ui.enter("/u").until("no command /u").press("\x03").enter("/undo").until("another session's")
    ui.answer("n").until("Describe a task").idle()
    assert [path.name for path in workspace.iterdir()] == ["theirs"]
    ui.enter("/undo").answer("y").until(r"Removed: theirs\s+Undid run 2")


def test_a_word_being_typed_does_not_answer_a_question(open_screen, server, workspace):
    typing = threading.Event()
    server.play(lambda body: typing.wait(20) and call("write", path="a", content="a"))
    ui = open_screen("--permissions", "ask", "-i", "Work").until("Type to steer")
    ui.press("pla").until("› pla")
    typing.set()
    while "Allow this" not in ui.visible:
        ui.press("a").read()
    ui.enter("y").until("› pla+y").press(ESC).until("Cancelled")
    assert not (workspace / "a").exists() and "Not run" in ui.text


def test_a_paste_is_one_editable_block_and_the_cursor_is_real(ui, server):
    server.play("Ok.")
    ui.paste("first\r\nsecond\r汉字").until("汉字")
    ui.until(lambda: ui.cursor == ("  汉字", 6) and not ui.emulator.cursor.hidden)
    assert not server.requests
    ui.press(UP + "\x05!" + DOWN + "\x05\\\r" + "last\x1b\rline")
    ui.press("\x1b[I\x1b[13;2ua\x1b[O\x1b[27;2;13~b\r").until("Ok.").idle()
    assert said(server) == ["first\nsecond!\n汉字\nlast\nline\na\nb"]
    server.play("One.", "Two.", "Three.")
    ui.paste("!touch x").press("\r").until("One.").idle().paste("/new").press("\r").until("Two.")
    ui.idle().enter("/new\x1b\rthings").until("Three.")
    assert said(server)[1:] == ["!touch x", "/new", "/new\nthings"]


@pytest.mark.parametrize("key", [ESC, "\x03"])
def test_cancel(ui, server, key):
    server.play(bash("echo begun$((1+1)); sleep 100"), "Went on.")
    ui.enter("Wait").until("begun2").enter("/new").until("/new cannot be used during a run")
    ui.enter("unheard").until("Next: unheard").press(key)
    ui.until("Cancelled").until("› unheard").enter(" again").until("Went on.")
    assert said(server) == ["Wait", "unheard again"]


def test_typing_during_a_run_steers_its_next_turn(ui, server, workspace):
    server.play(bash("echo begun$((1+1)); until test -e go; do sleep 0.02; done"), "Done.")
    ui.enter("Work").until("begun2").enter("Use tabs").until("Next: Use tabs").press(F4)
    ui.until("reasoning low|· low")
    (workspace / "go").touch()
    ui.until("Done.")
    assert server.last["messages"][-1] == {"role": "user", "content": "Use tabs"}
    assert [body.get("reasoning_effort") for body in server.requests] == [None, "low"]


def test_f2_searches_across_providers_without_waiting_for_them(open_screen, server, home):
    listed = threading.Event()
    with ModelServer() as other:
        other.routes["/v1/models"] = lambda body: listed.wait(20) and {"data": [{"id": "mystery"}]}
        providers = [server.provider(), {"id": "far", "baseUrl": other.url, "costClass": "own-key"}]
        saved = configure(**defining(*providers)).read_text()
        other.play("From afar.")
        ui = open_screen().idle().press(F2).until("lab/scripted +200k +free").until("refreshing")
        ui.press("far mys").until("Nothing matches")
        listed.set()
        ui.until("far/mystery +~32.8k +unknown").press("\r").until("is unknown, so ~32768")
        ui.idle().enter("Hello").until("From afar.").until(
            lambda: "unknown" in ui.status or "$?" in ui.status
        )
    assert other.last["model"] == "mystery" and ui.status.startswith("far/mystery")
    assert (home / ".soba/config.json").read_text() == saved


def test_f4_cycles_only_what_is_declared_and_shift_tab_stops_short_of_full(ui, server):
    for level in ("low", "high", "default", "low"):
        ui.press(F4).until(lambda level=level: level in ui.status)
    ui.enter("/reasoning medium").until(r"default \(asked: medium\)").press(F4).until("low ·")
    for mode in ("read-only", "ask", "auto", "read-only"):
        ui.press(SHIFT_TAB).until(lambda mode=mode: ui.status.endswith(mode))
    server.play("Ok.")
    ui.enter("/new").until("Session 2").idle().enter("Hello").until("Ok.")
    assert server.last["reasoning_effort"] == "low" and "write" not in server.tool_names()


def test_at_the_turn_limit_one_key_continues(open_screen, server):
    server.play(call("search"), "Finished.")
    open_screen("--max-turns", 1, "-i", "Work").until("Press Enter").press("\r").until("Finished.")
    assert said(server) == ["Work", "Go on."]


@pytest.mark.slow
def test_completion_history_and_the_editor(open_screen, server, workspace, home, monkeypatch):
    (workspace / "src").mkdir()
    (workspace / "src/parser.py").touch()
    monkeypatch.setenv("EDITOR", "sed -i s/Read/Edited/")
    server.otherwise = lambda body: f"Answer {len(server.requests)}."
    ui = open_screen().idle().press("/the").until("choose the colours").press("\t ").until("paper")
    ui.press("\x03").press("@s").until(r"(?m) src/ *$")
    ui.press("\x03").press("Read @pars").until(r"(?s)Read @pars.*src/parser.py")
    ui.press("\t\r").enter("now")
    ui.until("Answer 1.").idle().press("\x04").ended()
    again = open_screen().idle().press("\x12").until("History").press("parser").until("Read @src")
    again.press("\r").press("\x07").until("› Edited").press("\r").until("Answer 2.")
    assert said(server) == ["Edited @src/parser.py now"]


def test_a_direct_command_gets_the_terminal_and_the_model_does_not_hear_of_it(ui, server):
    ui.enter("!printf 'name? '; read name; printf \"hi $name\"; exit 3").until(r"(?m)^name\?")
    ui.enter("there").until(r"hi there\s+exit 3")
    ui.enter("!echo nap$((1+1)); exec sleep 100").until("nap2").press("\x03").until(
        "exit 130"
    ).idle()
    ui.enter("!ulimit -c 0; echo nap$((1+2)); exec sleep 100").until("nap3").press("\x1c")
    ui.until("exit 131").idle().enter("!echo nap$((2+2)); exec sleep 100").until("nap4")
    ui.process.kill(signal.SIGTERM)
    assert ui.ended() == 0 and not server.requests


@pytest.mark.parametrize(
    ("editor", "error"), [("vi'", "No closing"), (r"""sh -c 'printf "\351" > $0'""", "decode")]
)
def test_early_keys_and_a_failing_editor(open_screen, server, monkeypatch, editor, error):
    monkeypatch.setenv("VISUAL", editor)
    server.play("Heard.")
    ui = open_screen().enter("Early").until("Heard.").idle()
    ui.press("kept\x07").until(rf"{error}[\s\S]*› kept")
    assert said(server) == ["Early"]


def test_a_refused_task_comes_back_and_keeps_its_images(open_screen, server, workspace):
    blind = server.provider("blind", vision=False)
    configure(**defining(blind, server.provider()))
    (workspace / "dot.gif").write_bytes(b"GIF89a\x01\x00\x01\x00\x00\x00\x00;")
    server.play("Seen.")
    ui = open_screen("--image", "dot.gif", "-i", "Look").until(r"cannot see[\s\S]*› Look")
    ui.idle().press(F2).until("lab/scripted").press("lab/").until("1/1").press("\r")
    ui.until(lambda: ui.status.startswith("lab/scripted ·")).idle().press("\r").until("Seen.")
    assert "data:image/gif" in str(said(server))


def test_a_local_session_stays_local_when_it_is_picked_and_after_compaction(open_screen, server):
    with ModelServer() as metered:
        paid = {**metered.provider("paid"), "costClass": "own-key"}
        configure(provider="paid", registry={"customProviders": [server.provider("lab"), paid]})
        server.otherwise = lambda body: "Notes." if is_summary(body) else "word " * 2000 + "\nEnd."
        session = api.run("Old task", overrides={"provider": "lab"}).session_id
        api.run("More", session=session)
        ui = open_screen("-r").until("Old task").press("\r").until("End.").idle()
        assert ui.status.startswith("lab/scripted ·")
        ui.enter("/compact").until("Compacted from").idle()
        ui.press("\x04").ended()
        assert api.run("More", session=session).runtime == "lab" and not metered.completions


@pytest.mark.slow
def test_resume_compact_and_the_rest(open_screen, server):
    server.otherwise = lambda body: (
        "The notes." if is_summary(body) else "word " * 2000 + "\nThe end."
    )
    earlier = api.run("Old task")
    api.run("More", session=earlier.session_id)
    api.run("Unrelated")
    ui = open_screen("-r").until("Old task").press(f"old {earlier.session_id}")
    ui.until("1/1").press("\r")
    ui.until("The end.").idle()
    ui.enter("/thme").until(r"Did you mean `theme`[\s\S]*› /thme").press("\x03")
    for command, shown in [
        ("/compact", "Compacted from"),
        ("/capsule", "The notes."),
        ("/context", "Hard limit +184k"),
        ("/auto-compact off", "until the window is full"),
        ("/config maxTurns", r"maxTurns +40  \(default\)"),
        ("/reasoning low", "· (reasoning )?low"),
        ("/model lab/scripted", "Model: lab/scripted"),
        ("/config", r'(?s)model +"scripted" +\(session.*"low"} +\(session.*auto +false +\(session'),
        ("/capsule please", "/capsule takes no text"),
        ("/help", "Ctrl-G"),
        ("/theme nope", "Choose one of: graphite"),
        ("/undo", "No run has changes"),
        ("/init", "write AGENTS.md|The end"),
        ("/lang ru", "Опишите задачу"),
        ("/lang zh", "描述任务"),
    ]:
        ui.enter(command).until(shown).idle()
    assert ui.enter("/exit").ended() == 0


def test_no_color_and_control_sequences(open_screen, server, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    evil = "\x1b]0;title\x07\x1b[2J&#27;[3J[red]safe"
    server.play(
        Turn(f"{evil}\n```py\nx = '{evil}'\n```", [call("plan", steps=[evil]), call(evil)], evil)
    )
    server.play(Fail(400, evil))
    ui = open_screen("-i", "Work").until("rejected the request").idle()
    assert "[red]safe" in ui.text
    assert not re.search(r"\x1b\]|\x1b\[[23]J|\x1b\[(\d+;)*(3\d|4\d|9\d)[;m]", ui.raw)


def test_the_terminal_is_restored_after_a_signal_in_mid_run(ui, server):
    server.play(bash("echo begun$((1+1)); sleep 100"))
    ui.enter("Wait").until("begun2").process.kill(signal.SIGTERM)
    assert ui.ended() == 0


def test_the_terminal_is_restored_after_bad_configuration(open_screen):
    ui = open_screen("-s", "nope")
    assert ui.ended() == 2 and "There is no session" in ui.visible


def test_the_terminal_is_restored_after_a_crash(open_screen, server, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import rich.syntax\nrich.syntax.Syntax = None\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    server.play("```py\nx = 1\n```")
    ui = open_screen("-i", "Work")
    assert ui.ended() == 1 and "Soba has a fault" in ui.visible


@pytest.mark.parametrize("language", ["ru", "zh"])
def test_every_message_is_translated(language):
    folder = Path(api.__file__).parent / "tui"
    wanted = {
        found[2] for found in extract.extract_from_dir(folder, keywords={"_": None, "N_": None})
    }
    for module in (formatting, review, rewind_result, setup_report):
        shared = extract.extract_from_file("python", module.__file__, {"translate": None})
        wanted |= {found[1] for found in shared}
    base = folder / f"locale/{language}/LC_MESSAGES/soba"
    with base.with_suffix(".po").open("rb") as source, base.with_suffix(".mo").open("rb") as built:
        written, compiled = (
            {m.id: m.string for m in catalogue if m.id and m.string and not m.fuzzy}
            for catalogue in (pofile.read_po(source), mofile.read_mo(built))
        )
    assert written.keys() == wanted and compiled == written, "run bin/translate"
    for message, translation in written.items():
        assert sorted(re.findall(r"{\w+}", message)) == sorted(re.findall(r"{\w+}", translation))


def test_diff_names_a_new_empty_file(ui, server):
    server.play(bash("touch empty.txt; echo text > full.txt"), "Done.")
    ui.enter("Make them").until("Changed: ").idle()
    ui.enter("/diff").until(r"\+\+\+ b/full.txt").idle()
    assert "b/empty.txt" in ui.text and ui.text.count("diff --git") == 1


@pytest.mark.slow
def test_each_run_is_checked_and_gets_its_verdict(open_screen, server):
    server.play("One.", call("write", path="a", content="x"), "Two.", bash("rm a"), *"345")
    ui = open_screen("--check", "test -e a").idle()
    ui.enter("First").until("Verified: the check passed.").idle()
    assert ui.text.count("● bash test -e a") == 2 and "The check failed (exit 1)" in ui.text
    ui.enter("Second").until("Not verified: the check did not pass.")
