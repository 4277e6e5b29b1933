"""Real pip, npm and git fetch through the proxy, in auto mode and with no escalation."""

import subprocess
import zipfile

import pytest

from support.command import of_type
from support.hosts import ADDRESS, allowing
from support.npm import publish_npm_package
from support.programs import need
from support.script import bash


@pytest.fixture
def origin(secure_web):
    return f"https://packages.example.test:{secure_web.port}"


@pytest.fixture
def fetch(soba):
    """Run a command with the host unlisted and then listed, and return what it then printed."""

    def fetch(command):
        [refused] = soba.use(bash(command))
        assert "`--allow-host packages.example.test:" in refused and "[Exit code" in refused
        events = soba.events(bash(command), "Done.", **allowing("packages.example.test", ADDRESS))
        [finished] = of_type(events, "tool_finished")
        assert finished.exit_code == 0, finished.text
        assert not of_type(events, "approval_requested")
        assert [e.host for e in of_type(events, "host_contacted")] == ["packages.example.test"]
        return finished.text

    return fetch


@pytest.mark.slow
def test_pip(fetch, origin, public, secure_web):
    (folder := public / "simple/tiny").mkdir(parents=True)
    with zipfile.ZipFile(folder / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('tiny from pip')")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
        )
    options = f"--retries 0 --cert authority.pem -i {origin}/simple"
    command = f"PIP_CONFIG_FILE=/dev/null {need('pip')} install {options} -t libs tiny"
    assert "tiny from pip" in fetch(f"{command} && python libs/tiny.py")
    assert "/simple/pip/" not in str(secure_web.requests)  # its check for its own update


@pytest.mark.slow
def test_npm(fetch, origin, public, workspace):
    need("npm")
    manifest = {"name": "tiny", "version": "1.0.0"}
    publish_npm_package(public, origin, manifest, {"index.js": "console.log('tiny from npm')"})
    (workspace / "package.json").write_text("{}")
    options = "--no-audit --no-update-notifier --fetch-retries 0 --cafile authority.pem"
    command = f"npm install {options} --registry {origin} tiny && node -e 'require(\"tiny\")'"
    assert "tiny from npm" in fetch(command)


def test_git(fetch, origin, public):
    script = (
        "git init -q source && cd source && echo 'tiny from git' > file && git add file && "
        "git -c user.name=T -c user.email=t@example.com commit -qm First && "
        "git clone -q --bare . ../tiny.git && git -C ../tiny.git update-server-info"
    )
    subprocess.run(script, shell=True, cwd=public, check=True)
    command = f"GIT_SSL_CAINFO=$PWD/authority.pem git clone {origin}/tiny.git && cat tiny/file"
    assert "tiny from git" in fetch(command)
