"""Naming the toolchain variables that commands do not get."""

import json
import subprocess

import pytest

from soba.config.loader import load
from soba.config.withheld_variables import (
    TOOLCHAIN_VARIABLES,
    find_withheld_variables,
    take_unannounced_variables,
)
from support.command import cli, configure, write_json
from support.script import bash

KEY = "sk-test-0123456789abcdefghij"


def test_the_command_passes_them_and_keeps_what_is_listed(soba, workspace, monkeypatch):
    for name in ("JAVA_HOME", "VIRTUAL_ENV", "NODE_ENV", "OWN"):
        monkeypatch.setenv(name, name.lower())
    monkeypatch.setenv("GEM_HOME", "")
    monkeypatch.setenv("CARGO_TARGET_DIR", "/read-only/in/the/sandbox")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NODE_OPTIONS", f"--title {KEY}")
    monkeypatch.setenv("PIP_INDEX_URL", "https://ann:hunter2@example.com/simple")
    monkeypatch.setenv("MAVEN_OPTS", "-Ddb.password=hunter2")
    entries = {str(workspace): {"commandEnv": ["NODE_ENV"]}}
    file = configure(commandEnv=["OWN", "OPENAI_API_KEY"], workspaces=entries)
    withheld = find_withheld_variables(load())
    assert withheld.names == ["VIRTUAL_ENV", "JAVA_HOME"]
    assert withheld.with_credentials == ["PIP_INDEX_URL", "MAVEN_OPTS"]
    subprocess.run(["sh", "-c", withheld.configure], check=True)
    assert json.loads(file.read_text())["commandEnv"] == ["OWN", "VIRTUAL_ENV", "JAVA_HOME"]
    [seen] = soba.use(bash("echo $OWN $JAVA_HOME $VIRTUAL_ENV $NODE_ENV"))
    assert "own java_home virtual_env node_env" in seen
    assert find_withheld_variables(load()).names == []


def test_every_variable_that_is_named_is_really_withheld(soba, monkeypatch):
    for name in TOOLCHAIN_VARIABLES:
        if not name.startswith(("PYTHON", "SSL_")):  # these would affect Soba's own processes
            monkeypatch.setenv(name, "/marker")
    [seen] = soba.use(bash("env"))
    assert "PATH=" in seen and "/marker" not in seen


def test_no_command_is_offered_that_a_given_file_would_override(monkeypatch, tmp_path):
    monkeypatch.setenv("JAVA_HOME", "/java")
    withheld = find_withheld_variables(load(".", write_json(tmp_path / "a", {"commandEnv": []})))
    assert (withheld.names, withheld.configure) == (["JAVA_HOME"], None)


def test_each_variable_is_announced_once(monkeypatch, home):
    assert take_unannounced_variables(load()) is None and not (home / ".soba").exists()
    monkeypatch.setenv("JAVA_HOME", "/java")
    assert take_unannounced_variables(load()).names == ["JAVA_HOME"]
    assert take_unannounced_variables(load()) is None
    monkeypatch.setenv("GOPATH", "/go")
    assert take_unannounced_variables(load()).names == ["JAVA_HOME", "GOPATH"]
    monkeypatch.delenv("JAVA_HOME")
    assert take_unannounced_variables(load()) is None

    (file := home / ".soba/notices.json").write_text("{broken")
    assert take_unannounced_variables(load()).names == ["GOPATH"]
    assert json.loads(file.read_text()) == {"version": 1, "withheld_variables": ["GOPATH"]}
    file.write_text(newer := '{"version": 2}')
    assert take_unannounced_variables(load()) is None and file.read_text() == newer


@pytest.mark.slow
def test_the_doctor_names_them():
    command, env = """soba config set commandEnv '["JAVA_HOME"]'""", {"JAVA_HOME": "/java"}
    env["GOPROXY"] = "https://ann:hunter2@example.com"
    text = cli("doctor", env=env).stdout
    assert f"\n    {command}\n  GOPROXY seems to hold a" in text and "hunter2" not in text
    report = json.loads(cli("doctor", "--json", env=env).stdout)
    assert report["withheld_variables"] == {
        "names": ["JAVA_HOME"],
        "configure": command,
        "with_credentials": ["GOPROXY"],
    }
