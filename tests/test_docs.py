import json
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import soba
from soba.config.runtime_registry import RUNTIMES, RuntimeEntry
from soba.session.session_tools import SessionTools
from soba.testing import ScriptedModel
from support.command import configure, defining
from support.hub import Hub
from support.script import bash

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    assert page == PAGES[0] or str(page.relative_to(ROOT)) in PAGES[0].read_text()


def examples(language, *pages):
    texts = [(ROOT / page).read_text() for page in pages]
    return [found for text in texts for found in re.findall(rf"(?s)```{language}\n(.*?)```", text)]


def test_the_python_examples_run(server, monkeypatch):
    monkeypatch.setenv("SOBA_BASE_URL", server.url)
    server.otherwise = "An answer."
    for example in examples("python", "docs/apps/python.md"):
        assert "An answer." in subprocess.check_output([sys.executable, "-c", example], text=True)


@pytest.mark.slow
def test_the_examples_of_matching_and_the_hub_run(server, tmp_path):
    def lookup_order(number: int):
        """Find an order."""

    server.otherwise = "An answer."
    configure(**defining(server.provider()))
    with Hub(Path.home()) as hub:
        key = re.search(r"SOBA_HUB_KEY=(\S+)", hub.start("--with-worker").said)[1]
        for example in examples("python", "docs/models/runtimes.md", "docs/apps/hub.md"):
            names = {"soba": soba, "URL": hub.url, "KEY": key, "lookup_order": lookup_order}
            exec(example, names)
            assert names["result"].text == "An answer."


def test_the_shell_examples_use_real_commands_and_flags():
    surface = (ROOT / "tests/surface.txt").read_text().splitlines()
    commands = [line.removeprefix("command ") for line in surface if line.startswith("command ")]
    text = "".join(examples("sh", *PAGES)).replace("\\\n", " ")
    lines = re.findall(r"(?m)(?:^|[ /])(soba(?:-worker)? [^#|\n]*)", text)
    assert len(lines) > 30
    for line in lines:
        own = [name for name in commands if f"{line} ".startswith(f"{name} ")]
        for flag in re.findall(r"(?<=[ \[])--?[a-z][\w-]*", re.split(' -- |"', line)[0]):
            assert any(f"flag {name} {flag}" in surface for name in own), line


def test_the_example_of_rules_is_obeyed(server):
    (rules,) = (one for one in examples("json", "docs/using/permissions.md") if "deny" in one)
    configure(**defining(server.provider()), **json.loads(rules))
    server.play(bash("git push"), "Refused.")
    soba.run("Push")
    assert "denyCommands" in server.tool_results()[0]


@pytest.mark.slow
def test_the_editors_examples_start_a_real_command():
    found = [json.loads(example) for example in examples("json", "docs/using/editors.md")]
    servers = [server for one in found for server in one["agent_servers"].values()]
    assert len(servers) == 2
    for server in servers:
        command = [Path(server["command"]).name, *server["args"]]
        hello = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "initialize",
            "params": {"protocolVersion": 1},
        }
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
            agent.stdin.write(json.dumps(hello).encode() + b"\n")
            agent.stdin.flush()
            assert json.loads(agent.stdout.readline())["result"]["agentInfo"]["name"] == "soba"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    made_by_the_reader = ("count_lines.py", "echo.py")
    roots = (ROOT, ROOT / "src/soba")
    named = re.findall(r"[` ]((?:\w+/)+\w+\.py)\b", page.read_text())
    if page.parent.name != "contributing":
        named = [path for path in named if path.startswith(("tests/", "examples/", "benchmarks/"))]
    missing = [path for path in named if not any((root / path).exists() for root in roots)]
    assert [path for path in missing if not path.endswith(made_by_the_reader)] == []


def test_the_guides_tool_passes_the_guides_test(soba, workspace, monkeypatch):
    tool, test, _ = examples("python", "docs/contributing/extending.md")
    exec(tool + test, names := {"__name__": "guide"})
    monkeypatch.setattr(
        SessionTools, "loop_tools", lambda self, *_: [names["CountLinesTool"](self.permissions)]
    )
    names["test_it_counts_the_lines_of_files_in_the_workspace_only"](soba, workspace)


def test_the_guides_runtime_answers(monkeypatch):
    module = types.ModuleType("echo")
    exec(examples("python", "docs/contributing/extending.md")[-1], vars(module))
    monkeypatch.setitem(sys.modules, "echo", module)
    monkeypatch.setitem(RUNTIMES, "echo", RuntimeEntry(id="echo", name="E", factory="echo:FACTORY"))
    assert soba.run("Hello", overrides={"runtime": "echo"}).text == "You said: Hello"


def test_the_tests_in_the_guide_to_testing_pass():
    first, second = examples("python", "docs/apps/testing.md")
    exec(first + second, names := {"__name__": "guide"})
    names["test_it_looks_the_order_up"]()
    with ScriptedModel() as model:
        names["test_a_spent_quota_is_reported"](model)
