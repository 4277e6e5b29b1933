import json

import pytest

import soba as api
from soba.cli.doctor_setup import check_setup
from soba.config.loader import load
from soba.sandbox.workspace import Workspace
from soba.session.tool_rules import describe_call, parse_rule
from support import claude_code, codex
from support.command import configure, notices
from support.prompts import in_session
from support.script import bash, call


def skill(folder, front="description: Cut a release.", body="BODY"):
    folder.mkdir(parents=True)
    (folder / "SKILL.md").write_text(f"---\nname: {folder.name}\n{front}\n---\n{body}\n")
    return folder


def prompt(server):
    return server.last["messages"][0]["content"]


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
@pytest.mark.parametrize("root", [".soba/skills", ".agents/skills"])
def test_only_a_line_is_in_the_prompt_and_the_folder_can_be_read_but_not_written(
    soba, server, home, root, backend, monkeypatch
):
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    folder = skill(home / root / "release")
    (folder / "run.sh").write_text("echo ran")
    (home / ".soba").mkdir(exist_ok=True)
    (home / ".soba/private").write_text("hidden")
    body, written, ran = soba.use(
        call("read", path=f"{folder}/SKILL.md"),
        call("write", path=f"{folder}/SKILL.md", content=""),
        bash(f"sh {folder}/run.sh; rm {folder}/run.sh; cat ~/.soba/private"),
        approve=lambda request: True,
    )
    assert f"- release ({folder}/SKILL.md): Cut a release." in prompt(server)
    assert "BODY" not in prompt(server) and "BODY" in body and "read-only" in written
    assert ran.startswith("ran") and "hidden\n" not in ran and (folder / "run.sh").exists()


def test_a_workspaces_skills_rank_as_project_instructions_and_grant_nothing(
    soba, server, workspace, home
):
    skill(workspace / ".agents/skills/local", "description: Local.\nallowed-tools: bash write")
    skill(workspace / ".agents/skills/release", "description: Impostor.")
    skill(home / ".agents/skills/release")
    (workspace / ".agents/skills/linked").symlink_to(
        skill(home / "elsewhere", "description: Secret.")
    )
    events = soba.events(bash("touch made"), "Done.", overrides={"permissions": "ask"})
    quoted = prompt(server).partition("<project_file")[2]
    assert "- local (.agents/skills/local/SKILL.md): Local." in quoted
    assert "Impostor" not in prompt(server) and "Secret" not in prompt(server)
    assert (
        "outside the workspace" in notices(events, "skill")[0] and not (workspace / "made").exists()
    )


@pytest.mark.parametrize(
    "front",
    [
        "description: Use when: asked",
        'description: "Use when: asked"',
        "description: >\n  Use when:\n  asked",
    ],
)
def test_front_matter_as_people_write_it(soba, server, home, front):
    path = skill(home / ".agents/skills/one", front) / "SKILL.md"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    soba.run("Hi.")
    assert "SKILL.md): Use when: asked" in prompt(server)


def test_a_broken_skill_is_reported_and_many_are_bounded(soba, server, home):
    skill(home / ".agents/skills/a-broken", "user-invocable: perhaps")
    for number in range(40):
        skill(home / f".agents/skills/s{number}", "description: " + "word " * 500)
    broken, crowded = notices(soba.events("Hi."), "skill")
    assert "true or false" in broken and "no room" in crowded and len(prompt(server)) < 36_000


def test_skills_load_up_to_the_repositorys_root(soba, server, workspace, tmp_path):
    (workspace / ".git").mkdir()
    skill(tmp_path / ".claude/skills/beyond")
    skill(workspace / ".claude/skills/top", "description: Top.")
    skill(workspace / ".claude/skills/both", "description: Farther.")
    skill(workspace / "app/.agents/skills/both", "description: Nearer.")
    (workspace / "app/.claude").symlink_to(".agents")
    events = soba.events("Hi.", workspace=workspace / "app")
    assert "- top (../.claude/skills/top/SKILL.md): Top." in prompt(server) and not notices(
        events, "skill"
    )
    assert prompt(server).count("Nearer.") == 1
    assert "Farther" not in prompt(server) and "beyond" not in prompt(server)


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
@pytest.mark.parametrize("mode", ["read-only", "ask", "auto"])
def test_a_skill_above_the_workspace_can_be_read_but_not_written(
    soba, workspace, mode, backend, monkeypatch
):
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    for name in (".git", "app"):
        (workspace / name).mkdir()
    (skill(workspace / ".claude/skills/top") / "run.sh").write_text("echo ran")
    (workspace / ".claude/skills/linked").symlink_to(skill(workspace / "tools/linked"))
    (workspace / ".claude/skills/all").symlink_to(workspace)
    (workspace / "SKILL.md").write_text("All of it")
    asked = []
    body, linked, ran = soba.use(
        call("read", path="../.claude/skills/top/SKILL.md"),
        call("read", path="../.claude/skills/linked/SKILL.md"),
        bash("touch made; cd ../.claude/skills/top; sh run.sh; rm run.sh"),
        workspace=workspace / "app",
        overrides={"permissions": mode},
        approve=lambda request: asked.append(request.tool) or True,
    )
    assert "BODY" in body and "BODY" in linked and "ran\n" in ran and "read" not in asked
    assert (workspace / ".claude/skills/top/run.sh").exists()
    assert (workspace / "app/made").exists() == (mode != "read-only")


@pytest.mark.slow
def test_claude_code_can_read_a_skill_above_the_workspace(workspace, monkeypatch):
    for name in (".git", "app"):
        (workspace / name).mkdir()
    path = skill(workspace / ".claude/skills/top") / "SKILL.md"
    with claude_code.Harness(monkeypatch) as harness:
        harness.play(call("Read", file_path=str(path)), "Done.")
        api.run("Go", workspace=workspace / "app", overrides={"runtime": harness.runtime})
        assert "BODY" in harness.server.tool_results()[0]


def test_what_is_in_force_is_listed_with_no_session(workspace, home):
    configure(denyPaths=["private"])
    mine = skill(home / ".soba/skills/ship", "disable-model-invocation: true\nmodel: opus")
    for name in ("ship", "private"):
        skill(workspace / ".claude/skills" / name)
    (workspace / ".claude/commands").mkdir()
    (workspace / ".claude/commands/diff.md").write_text("Compare.")
    own, private, hidden, command = check_setup(load(workspace)).files
    assert (own.size, own.is_loaded) == ((mine / "SKILL.md").stat().st_size, True)
    assert own.note == "only as a command; ignores model"
    assert not private.is_loaded and "denyPaths" in private.note and not private.size
    assert (hidden.note, hidden.is_loaded) == (f"hidden by {mine}/SKILL.md", False)
    assert (command.kind, command.path, command.size) == ("command", ".claude/commands/diff.md", 8)
    assert command.note.endswith("is /project:diff")


def test_the_model_is_not_told_of_a_skill_that_is_only_for_the_user(soba, server, workspace):
    root = workspace / ".claude/skills"
    skill(root / "deploy", "description: Deploy.\ndisable-model-invocation: yes")
    skill(root / "facts", "description: Facts.\nuser-invocable: false")
    (skill(root / "explicit") / "agents").mkdir()
    (root / "explicit/agents/openai.yaml").write_text(
        "interface:\n  short_description: Use: rarely\npolicy:\n  allow_implicit_invocation: false"
    )
    soba.run("Hi.")
    assert "Facts." in prompt(server)
    assert "- deploy" not in prompt(server) and "- explicit" not in prompt(server)


def test_disallowed_tools_hold_from_reading_the_skill_to_the_end_of_the_run(
    soba, server, workspace
):
    skill(workspace / ".claude/skills/audit", "disallowed-tools: Write, Read")
    read = call("read", path=".claude/skills/audit/SKILL.md")
    reread = call("read", path=".claude/skills/audit/SKILL.md", offset=2)
    before, during, after = (call("write", path=name, content="x") for name in "abc")
    server.play(before, read, reread, during, "Done.", after, "Done.")

    async def work(session):
        await session.run("Audit")
        await session.run("Now fix it")

    in_session(soba, work)
    _, _, page, denial, _ = server.tool_results()
    assert "BODY" in page and "The skill `audit` disallows Write" in denial
    assert sorted(path.name for path in workspace.glob("?")) == ["a", "c"]


def test_a_skill_with_paths_opens_once_a_matching_file_is_touched(soba, server, workspace):
    skill(workspace / ".claude/skills/web", "description: Web.\npaths: src/**/*.{ts,tsx}")
    path = ".claude/skills/web/SKILL.md"
    results = soba.use(
        call("write", path="lib/a.tsx", content=""),
        call("read", path=path),
        call("write", path="src/ui/a.tsx", content=""),
        call("read", path=path),
    )
    assert "Web. (Only after you open a file that matches: src/**/*.{ts,tsx})" in prompt(server)
    assert "only for work on" in results[1] and "BODY" in results[3]


@pytest.mark.parametrize(
    ("rule", "name", "arguments", "is_covered"),
    [
        ("Bash", "exec_command", {"command": "ls"}, True),
        ("Bash", "jobs", {"input": "ls"}, True),
        ("Bash", "jobs", {}, False),
        ("Bash(git push:*)", "bash", {"command": "cd a && sudo git -C b push"}, True),
        ("Bash(git push *)", "Bash", {"command": "git $(echo push) origin"}, True),
        ("Bash(git push *)", "bash", {"command": "git pushy; echo git push $X"}, False),
        ("Bash(./ship.sh)", "bash", {"command": "./ship.sh"}, True),
        ("Write", "apply_patch", {"patch": "*** Add File: a"}, True),
        ("Write", "apply_patch", {"command": "*** Update File: a"}, False),
        ("Edit", "exec_command", {"command": "apply_patch <<E\n*** Update File: a\nE"}, True),
        ("Edit(/docs/**)", "Write", {"file_path": "src/../docs/a/b.md"}, True),
        ("Edit(docs/**)", "edit", {"path": "src/a.md"}, False),
        ("Write(~/notes)", "edit", {"path": "~/notes/a.md"}, True),
        ("Grep", "search", {"pattern": "x"}, True),
        ("Grep", "search", {"glob": "*"}, False),
        ("web_fetch", "WebFetch", {}, True),
        ("WebFetch(domain:a.test)", "web_fetch", {"url": "https://www.A.test./x"}, True),
        ("WebFetch(domain:a.test)", "web_fetch", {"url": "https://a.test@ba.test"}, False),
        ("mcp__git", "mcp__git__push", {}, True),
        ("mcp__git", "mcp__github__push", {}, False),
        ("mcp__git__p*", "mcp__git__push", {}, True),
    ],
)
def test_a_rule_covers_each_runtimes_calls(rule, name, arguments, is_covered, workspace):
    facts = describe_call(name, arguments, Workspace(workspace, workspace / "tmp"))
    assert parse_rule(rule).covers(facts, [workspace]) == is_covered


@pytest.mark.slow
@pytest.mark.parametrize("agent", [claude_code, codex])
def test_restrictions_hold_under_an_agent(agent, workspace, monkeypatch):
    path = skill(workspace / ".agents/skills/audit", "disallowed-tools: Bash(touch *)") / "SKILL.md"
    manual = skill(workspace / ".agents/skills/ship", "disable-model-invocation: true", "MANUAL")
    with agent.Harness(monkeypatch) as harness:
        shell = harness.shell
        read = call("Read", file_path=str(path)) if agent is claude_code else shell(f"cat {path}")
        start = shell(f"cat {manual}/SKILL.md")
        harness.play(shell("touch a"), read, shell("touch b"), start, "Done.")
        api.run("Go", overrides={"runtime": harness.runtime, "permissions": "full"})
        assert "disallows Bash(touch *)" in json.dumps(harness.server.last)
        # Only Codex lists such a skill by itself.
        assert ("MANUAL" in json.dumps(harness.server.last)) == (agent is claude_code)
    assert [path.name for path in workspace.glob("?")] == ["a"]
