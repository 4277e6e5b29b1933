import pytest

from soba import Decision
from support.command import configure, write_json
from support.script import call

ASK = {"permissions": "ask"}


def write(path, content="new"):
    return call("write", path=str(path), content=content)


def every_tool(path):
    path = str(path)
    return [
        call("read", path=path),
        call("search", pattern="private", path=path),
        call("edit", path=path, old="private", new="new"),
        write(path),
    ]


@pytest.fixture
def outside(tmp_path):
    """Its folder's name starts like the workspace's, which a comparison of strings would miss."""
    file = tmp_path / "workspace-other" / "file"
    file.parent.mkdir()
    file.write_text("private")
    return file


@pytest.mark.parametrize("path", ["../workspace-other/file", "link", "folder/file", None])
def test_no_file_tool_leaves_the_workspace_without_a_shell(soba, workspace, outside, path):
    def bash(command: str) -> str:
        """An app's tool, in the place of Soba's shell."""
        return command

    (workspace / "link").symlink_to(outside)
    (workspace / "folder").symlink_to(outside.parent)
    calls = [*every_tool(path or outside), call("search", pattern="private")]
    *results, found = soba.use(calls, tools=[bash])
    assert ["outside the workspace" in result for result in results] == [True] * 4
    assert found == "No matches.\n[Links not followed: folder, link. Try one as `path`.]"
    assert outside.read_text() == "private"


def test_a_dangling_link_creates_nothing_outside(soba, workspace, outside):
    (workspace / "link").symlink_to(outside.with_name("new"))
    assert "outside the workspace" in soba.use(write("link"))[0]
    assert not outside.with_name("new").exists()


@pytest.mark.parametrize("way", ["added", "full"])
def test_an_added_folder_or_full_mode_opens_it(soba, outside, way):
    ways = {"added": {"add_dirs": [outside.parent]}, "full": {"overrides": {"permissions": "full"}}}
    results = soba.use(every_tool(outside), **ways[way])
    assert results[:2] == ["private", f"{outside}:1:private"] and outside.read_text() == "new"


def test_what_would_run_later_can_be_read_but_not_written(soba, workspace):
    (workspace / ".git").mkdir()
    (workspace / ".git/config").write_text("[core]")
    (workspace / ".git/hooks").symlink_to("../scripts")
    (workspace / "alias").symlink_to(".git/config")
    paths = [".git/config", "alias", ".git/hooks/pre-commit", "scripts/pre-commit"]
    paths += [".soba/config.json", "sub/.git/hooks/pre-push", "sub/.git", ".GIT/config"]
    result = soba.run(
        [*map(write, paths), write(".gitignore"), call("read", path="alias")], "Done."
    )
    *refused, _, text = soba.server.tool_results()
    assert ["is read-only" in result for result in refused] == [True] * len(paths)
    assert (result.changed, text) == ((".gitignore",), "[core]")


def test_credentials_stay_closed_when_the_workspace_is_the_home_folder(soba, home):
    configure(extraInstructions=["private"])
    write_json(home / ".ssh/id", "private")
    (home / "notes").write_text("private")
    *results, found, listed = soba.use(
        [
            *every_tool("~/.ssh/id"),
            *every_tool(".soba/config.json"),
            call("search", pattern="private"),
            call("search", glob="**/id"),
        ],
        workspace=home,
    )
    assert ["closed to tools" in result for result in results] == [True] * 8
    assert (found, listed) == ("notes:1:private", "No files.")


def test_a_named_configuration_file_in_the_workspace_is_locked_or_with_a_key_closed(soba):
    path = write_json("ci.json", {"maxTurns": 9})
    tried = soba.use(write("ci.json"), call("bash", command="echo {} > ci.json"), config_path=path)
    assert "read-only" in tried[0] and "maxTurns" in path.read_text()
    write_json(path, {"apiKey": "a-key-of-some-length"})
    assert "closed to tools" in soba.use(write("ci.json"), config_path=path)[0]


def test_read_only_mode_offers_no_way_to_change_a_file(soba, server, workspace):
    (result,) = soba.use(write("a"), overrides={"permissions": "read-only"})
    assert "no tool `write`" in result and not (workspace / "a").exists()
    assert {"write", "edit"}.isdisjoint(server.tool_names())


def test_ask_mode_shows_the_diff_and_obeys_the_answer(soba, workspace):
    asked = []

    def approve(request):
        asked.append(request)
        return request.subject == "yes"

    results = soba.use(write("yes", "hi\n"), write("no/file"), overrides=ASK, approve=approve)
    assert asked[0].diff == "--- /dev/null\n+++ b/yes\n@@ -0,0 +1,1 @@\n+hi\n"
    assert "Denied" in results[1] and [path.name for path in workspace.iterdir()] == ["yes"]


def test_with_nobody_to_ask_an_edit_is_denied(soba, workspace):
    assert "Denied" in soba.use(write("a"), overrides=ASK)[0] and not (workspace / "a").exists()


def test_a_remembered_answer_covers_later_edits(soba):
    answers = [Decision(True, remember=True)]
    result = soba.run(
        write("a"), write("b"), "Done.", overrides=ASK, approve=lambda _: answers.pop()
    )
    assert result.changed == ("a", "b")


def test_a_change_made_during_the_question_is_not_overwritten(soba, workspace):
    def approve(request):
        (workspace / "a").write_text("mine")
        return True

    assert "changed while" in soba.use(write("a"), overrides=ASK, approve=approve)[0]
    assert (workspace / "a").read_text() == "mine"


def test_a_link_made_during_the_question_is_not_followed(soba, workspace, outside):
    def approve(request):
        (workspace / "sub").symlink_to(outside.parent)
        return True

    assert "outside the workspace" in soba.use(write("sub/file"), overrides=ASK, approve=approve)[0]
    assert outside.read_text() == "private"
