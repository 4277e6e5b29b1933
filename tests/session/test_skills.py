import pytest

from support.command import notices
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
    skill(home / ".agents/skills/a-broken", "- not a map")
    for number in range(40):
        skill(home / f".agents/skills/s{number}", "description: " + "word " * 500)
    broken, crowded = notices(soba.events("Hi."), "skill")
    assert "description" in broken and "no room" in crowded and len(prompt(server)) < 36_000
