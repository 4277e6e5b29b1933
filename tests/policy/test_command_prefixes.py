"""The prefix that a question offers, and what allowing it covers."""

import json
import shlex
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from soba import Decision, run
from soba.config.settings import Mode, Settings
from soba.core.actions import ShellCommandAction
from soba.policy.command_rules import CommandRules
from soba.policy.decide import decide
from soba.policy.verdicts import Allow, Ask, Deny
from support import claude_code, codex
from support.command import configure, notices, of_type
from support.script import bash, call

ASK = {"permissions": "ask"}


def verdict(line, *prefixes, mode="ask", outside=None, escalation=False, **settings):
    rules = CommandRules(Settings(allow_sandboxed_commands=prefixes, **settings), Path.cwd())
    return decide(ShellCommandAction("bash", line, outside, escalation), mode, rules)


@pytest.mark.parametrize(
    ("line", "prefix"),
    [
        ("npm test -- --bail", "npm test"),
        ("git commit -m 'Fix it'", "git commit"),
        ("git stash list", "git stash list"),
        ("cargo build --release", "cargo build"),
        ("npm run lint -- --fix", "npm run lint"),
        ("python -m pytest tests", "python -m pytest"),
        (".venv/bin/python3.12 -m pip install x", ".venv/bin/python3.12 -m pip install"),
        ("python manage.py test shop", "python manage.py test"),
        ("bash scripts/ci.sh -v", "bash scripts/ci.sh"),
        ("uv run pytest -x", "uv run pytest"),
        ("npx tsc --noEmit", "npx tsc"),
        ("./gradlew build", "./gradlew build"),
        ("pytest tests", "pytest"),
        ("ruff check .", "ruff check"),
        ("echo hi", "echo"),
        ("cd sub && npm test 2>&1 | tail -20", "npm test"),
        ("git add -A && git commit -m x", "git add"),
    ],
)
def test_a_question_offers_the_words_that_name_the_job(line, prefix):
    request = verdict(line).request
    assert (request.prefix, request.can_save) == (prefix, True)


def test_nothing_broad_or_useless_is_offered():
    for line in (
        *("git", "git -C sub status", "npm run", "npm $X", "make", "rm -r build", "/bin/rm a"),
        *("python", "python -c 'print(1)'", "python3 -", "node -e 1", "bash -c ls", "sh"),
        *("bash /dev/stdin", "uv run python", "npx -y x", "uv run rm a", "python -m pip"),
        *("env npm test", "sudo npm test", "timeout 5 npm test", "xargs ls", "find . -name a"),
        *("curl example.com", "deno eval 1", "cd ..", "'a b' c", "npm 'te\x1bst'"),
        *("A=1 npm test", "npm test > out", "npm test && rm a", "git reset --hard", "npm test ("),
    ):
        request = verdict(line).request
        assert (request.prefix, request.can_save) == ("", False), line


def test_everyday_forms_of_an_allowed_prefix_do_not_ask(workspace):
    for line in (
        *("npm test", "npm test -- -t 'a b' src/*.js", "npm test >/dev/null || true"),
        *("cd sub && npm test 2>&1 | tail -20", f"cd {workspace}/sub; npm test | head -n 5"),
        *("npm test | grep -iE 'fail|error' -A 3 | sort | uniq -c", 'npm test; echo "exit $?"'),
        *("git fetch && npm test", "npm test \"$(cat <<'END'\ntext\nEND\n)\""),
    ):
        assert verdict(line, "npm test", allow_commands=("git fetch",)) == Allow(), line


def test_every_part_of_a_line_must_be_covered(workspace, tmp_path):
    (workspace / "out").symlink_to(tmp_path)
    for line in (
        *("npm testing", "npm", "npm install", "./npm test", "tail -20", "cd sub"),
        *("npm test && curl example.com", "npm test; touch a", "npm test | sh", "npm test & ls"),
        *("npm test $(touch a)", "npm test `touch a`", "npm test <(touch a)", "npm test\ntouch a"),
        *("npm test > a", "npm test < /etc/hosts", "npm test | tee a", "npm test | sort -o a"),
        *("A=1 npm test", "export A=1; npm test", "npm() { true; }; npm test", "env npm test"),
        *("cd .. && npm test", "cd out && npm test", "cd && npm test", "cd - && npm test"),
        *("cd ~ && npm test", "npm test; cat /etc/hosts", "npm test; tail -n 5 /etc/hosts"),
        *("npm test; grep -r a", "npm test; grep 5 /etc/hosts", "npm test; echo /etc/*"),
        "cd 'a\0b' && npm test",
    ):
        assert isinstance(verdict(line, "npm test"), Ask), line


def test_a_no_break_space_in_a_rule_separates_its_words():
    assert verdict("npm test", "npm\xa0test") == Allow()
    assert isinstance(verdict("git push", deny_commands=("git\xa0push",)), Deny)


def test_a_prefix_overrides_neither_a_deny_rule_nor_a_risk():
    assert isinstance(verdict("git push", "git push", deny_commands=("git push",)), Deny)
    assert isinstance(verdict("git $X", "git", deny_commands=("git push",)), Ask)
    for mode in ("ask", "auto"):
        assert (
            "discard" in verdict("git reset --hard", "git reset --hard", mode=mode).request.reason
        )


WORDS = ["npm", "test", "run", "git", "stash", "python", "-m", "uv", "a.py", "$X", "'a b'", "tail"]
WORDS += ["-5", "cd", "echo", "rm", "&&", "|", ";", "2>&1", "> a", "$(ls)"]
lines = st.lists(st.sampled_from(WORDS), min_size=1, max_size=7).map(" ".join)


@given(lines, st.sampled_from(get_args(Mode)), st.booleans())
def test_outside_the_sandbox_a_prefix_is_neither_offered_nor_honoured(line, mode, escalation):
    options = {"mode": mode, "outside": "It leaves.", "escalation": escalation}
    plain = verdict(line, **options)
    assert verdict(line, *filter(str.isalpha, WORDS), **options) == plain
    assert not (isinstance(plain, Ask) and (plain.request.prefix or plain.request.can_save))


@given(lines)
def test_accepting_each_offer_ends_with_the_line_allowed(line):
    accepted = []
    while isinstance(found := verdict(line, *accepted), Ask) and found.request.prefix:
        assert found.request.prefix not in accepted
        assert shlex.split(found.request.prefix) == found.request.prefix.split(" ")
        accepted.append(found.request.prefix)
    assert found == Allow() or not accepted


def asked(soba, answer, *calls, **options):
    """Give `answer` to every question, and return the requests and all the events."""
    events = soba.events(*calls, "Done.", overrides=ASK, approve=lambda _: answer, **options)
    return [event.request for event in of_type(events, "approval_requested")], events


def test_a_prefix_holds_for_the_session_and_only_in_the_sandbox(soba, workspace):
    file = configure()
    leave = call("bash", command="touch c.txt", escalate="It must")
    steps = bash("touch a.txt"), bash("touch b.txt | tail -1"), leave, leave
    requests, _ = asked(soba, Decision(True, prefix=True), *steps)
    assert [(r.subject, r.prefix) for r in requests] == [
        ("touch a.txt", "touch"),
        *[("touch c.txt", "")] * 2,
    ]
    assert (workspace / "b.txt").exists() and file.read_text() == "{}"


def test_a_saved_prefix_holds_later_in_that_workspace_alone(soba, workspace, monkeypatch):
    file = configure(denyCommands=["rm"], unknown=1)
    (workspace / "sub").mkdir()
    save = Decision(True, save=True)
    requests, events = asked(soba, save, bash("touch a.txt"), bash("touch b.txt"))
    assert len(requests) == 1 and str(file) in notices(events, "approval_saved")[0]
    entries = {str(workspace): {"allowSandboxedCommands": ["touch"]}}
    saved = {"denyCommands": ["rm"], "unknown": 1, "workspaces": entries}
    assert json.loads(file.read_text()) == saved
    assert asked(soba, False, bash("touch c.txt"))[0] == [] and (workspace / "c.txt").exists()
    assert len(asked(soba, False, bash("touch d.txt"), workspace=workspace / "sub")[0]) == 1

    monkeypatch.setenv("SOBA_SANDBOX", "none")
    requests, _ = asked(soba, save, bash("touch e.txt"), bash("mkdir f"))
    assert [r.prefix for r in requests] == ["", ""] and json.loads(file.read_text()) == saved


def test_an_answer_that_cannot_be_saved_holds_for_the_session(soba):
    file = configure()

    def approve(request):
        file.write_text("{broken")
        return Decision(True, save=True)

    steps = bash("touch a.txt"), bash("touch b.txt"), "Done."
    events = soba.events(*steps, overrides=ASK, approve=approve)
    assert len(of_type(events, "approval_requested")) == 1 and file.read_text() == "{broken"
    assert "only for this session" in notices(events, "approval_not_saved")[0]


def test_a_refusal_and_a_key_are_never_saved(soba, monkeypatch):
    file = configure()
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-test-0123456789abcdefghij")
    assert len(asked(soba, Decision(False, save=True), *[bash("touch a.txt")] * 2)[0]) == 2
    [request], _ = asked(soba, Decision(True, save=True), bash(f"tool {key}"))
    assert request.prefix == "" and file.read_text() == "{}"


@pytest.mark.slow
def test_the_terminal_prompt_offers_a_prefix(soba, server, workspace):
    file = configure()
    commands = ("touch a.txt", "touch b.txt", "mkdir c", "rm a.txt")
    server.play(*map(bash, commands), "Done.")
    terminal = soba.terminal("--permissions", "ask", "Work")
    for shown, answer in (("`touch`", "p"), ("`mkdir`", "save"), (r"\[y/a/N", "s")):
        terminal.expect(shown)
        terminal.expect("why not] ")
        terminal.sendline(answer)
    terminal.expect("Done.")
    terminal.close()
    assert "The user said: s" in server.tool_results()[3]
    assert sorted(path.name for path in workspace.iterdir()) == ["a.txt", "b.txt", "c"]
    entry = json.loads(file.read_text())["workspaces"][str(workspace)]
    assert entry == {"allowSandboxedCommands": ["mkdir"]}


@pytest.mark.slow
@pytest.mark.parametrize("agent", [claude_code, codex], ids=["claude-code", "codex"])
def test_no_prefix_applies_where_an_agents_command_can_leave_the_sandbox(agent, monkeypatch):
    file, requests = configure(allowSandboxedCommands=["touch"]), []
    before = file.read_text()

    def approve(request):
        requests.append((request.subject, request.prefix, request.can_save))
        return Decision(True, prefix=True, save=True)

    commands = ["touch a.txt", "mkdir b.d", "mkdir c.d"]
    with agent.Harness(monkeypatch) as harness:
        harness.play(*map(harness.shell, commands), "Done.")
        run("Work", approve=approve, overrides=ASK | {"runtime": harness.runtime})
    assert requests == [(command, "", False) for command in commands]
    assert file.read_text() == before
