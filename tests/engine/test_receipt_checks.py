"""Which commands a receipt lists as checks."""

import pytest

import soba as api
from soba.core.formatting import receipt
from soba.core.messages import ToolEffect
from soba.core.results import ReceiptCheck
from soba.engine.receipt_builder import RunReceiptBuilder
from soba.policy.check_commands import is_check
from support import claude_code, codex
from support.script import bash, call

WRITE = call("write", path="a", content="a\n")
FULL = {"permissions": "full"}


def lines(result):
    return [line for line, _kind in receipt(result)]


def test_commands_that_only_look_or_wait_are_no_checks(soba):
    looks = ["ls", "git log", "git diff --stat", "sleep 0", "cd . && cat a | wc -l", "echo passed"]
    result = soba.run(WRITE, [bash(command) for command in looks], "Done.", overrides=FULL)
    assert result.checks == ()
    assert lines(result) == ["Changed: a", "Not checked: no check ran after the last change."]


def test_a_check_counts_only_after_the_last_change(soba):
    edit_and_check = "echo b > b && sh -c 'exit 0'"
    commands = ["sh -c 'exit 1'", edit_and_check, "ls; grep -q x a", "git status"]
    result = soba.run(WRITE, *map(bash, commands), "Done.", overrides=FULL)
    assert result.checks == (ReceiptCheck(edit_and_check, 0), ReceiptCheck("ls; grep -q x a", 1))


def test_a_check_of_an_edit_that_was_then_taken_back_does_not_count(soba, workspace):
    (workspace / "b").write_text("broken\n")
    before, during, after = "grep -q broken b", "grep -q fixed b", "test -s b"
    commands = [before, "echo fixed > b", during, "echo broken > b", after]
    result = soba.run(WRITE, *map(bash, commands), "Done.", overrides=FULL)
    assert result.changed == ("a",)
    assert result.checks == (ReceiptCheck(before, 0), ReceiptCheck(after, 0))


def test_a_check_by_a_scratch_file_counts_after_the_file_is_removed(soba):
    commands = ["echo false > try.sh", "echo true > try.sh", "sh try.sh", "rm try.sh"]
    result = soba.run(WRITE, *map(bash, commands), "Done.", overrides=FULL)
    assert (result.changed, result.checks) == (("a",), (ReceiptCheck("sh try.sh", 0),))


def test_what_a_check_writes_to_ignored_files_outdates_no_other_check():
    builder = RunReceiptBuilder()
    builder.add(ToolEffect(command="mypy", exit_code=1))
    builder.add(ToolEffect(command="pytest", exit_code=0, changed=(".cov",), ignored=(".cov",)))
    checks = (ReceiptCheck("mypy", 1), ReceiptCheck("pytest", 0))
    assert builder.changes_and_checks(()) == ((".cov",), checks)
    builder.add(
        ToolEffect(command="echo A > .env", exit_code=0, changed=(".env",), ignored=(".env",))
    )
    assert builder.changes_and_checks(()) == ((".cov", ".env"), ())


@pytest.mark.parametrize(
    ("line", "if_unchanged", "if_changed"),
    [
        ("timeout 60 uv run pytest -q 2>&1 | tail", True, True),
        ("cd web && npm run build", True, True),
        ("sed -i s/a/b/ f && python f", True, True),
        ("diff expected actual", True, True),
        ("git diff --exit-code", True, True),
        ("python fix.py", True, False),
        ("ruff check --fix", True, False),
        ("pytest && rm scratch.py", True, False),
        ("git -C src --no-pager log -3 | head", False, False),
        ("find . -name '*.py' | xargs grep -n TODO", False, False),
        ("while [ ! -e ready ]; do sleep 1; done", False, False),
        ("test -e a || echo missing", False, False),
        ("git add -A && git commit -m 'Run pytest'", False, False),
        ("git status --short; git branch -a", False, False),
        ("cat > t.py <<END\npytest\nEND", False, False),
        ("python server.py &", False, False),
        ("python --version", False, False),
        ("source .venv/bin/activate && pip list | grep x; exit 0", False, False),
        ("npm install", False, False),
        ("npm install && npm test", True, True),
        ("", False, False),
    ],
)
def test_what_counts_as_a_check(line, if_unchanged, if_changed):
    assert is_check(line, changed_files=False) is if_unchanged
    assert is_check(line, changed_files=True) is if_changed


@pytest.mark.slow
@pytest.mark.parametrize("module", [claude_code, codex], ids=["claude-code", "codex"])
def test_an_agents_piped_check_is_not_reported_as_a_pass(module, monkeypatch):
    piped = "sh -c 'exit 3' | tail"
    with module.Harness(monkeypatch) as agent:
        commands = ["touch made", "ls | head", piped, "sh -c 'exit 4'"]
        agent.play(*map(agent.shell, commands), "Done.")
        result = api.run("The task", overrides={"runtime": agent.runtime, **FULL})
    assert result.checks == (ReceiptCheck(piped, None, True), ReceiptCheck("sh -c 'exit 4'", 4))


@pytest.mark.parametrize(
    ("line", "hidden"),
    [
        ("pytest; echo exit=$?", True),
        ("pytest\nruff check .", True),
        ("pytest || true", True),
        ("pytest && echo passed || echo failed", True),
        ("python app.py; cat out.txt", True),
        ("if pytest; then echo passed; fi", True),
        ("for f in a b; do python $f.py; done", True),
        ("(pytest; true)", True),
        ("cd app; pytest && echo passed", False),
        ("(cd app && pytest) 2>&1", False),
        ("{ cd app; pytest; } > log", False),
        ("python prepare.py; pytest $(python list.py)", False),
        ("python server.py & sleep 1; pytest", False),
        ("set -euo pipefail\npytest\necho passed", False),
        ("pytest; code=$?; rm out; exit $code", False),
        ("pytest || exit 1", False),
        ("python - <<'END'\nassert 1\nEND", False),
    ],
)
def test_a_later_commands_exit_code_is_not_reported_as_the_checks(line, hidden):
    builder = RunReceiptBuilder()
    builder.add(ToolEffect(command=line, exit_code=0))
    builder.add(ToolEffect(command=line, exit_code=2))
    _, (zero, failed) = builder.changes_and_checks(())
    assert (zero.exit_code, zero.exit_code_hidden) == ((None, True) if hidden else (0, False))
    assert (failed.exit_code, failed.exit_code_hidden) == (2, False)
