import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from support.command import cli
from support.programs import need

ROOT = Path(__file__).parents[2]


def commit(source):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "A change"]):
        subprocess.run([need("git"), *identity, *command], cwd=source, check=True)


@pytest.mark.slow
def test_an_update_is_found_and_applied(soba, server, tmp_path, home, monkeypatch):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "soba.config.schema.json"):
        shutil.copy(ROOT / name, source)
    commit(source)
    # The copy borrows this environment's dependencies, so that no index is needed.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    packages = next(venv.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.setenv("PATH", f"{venv}/bin:{os.environ['PATH']}")
    for name, value in {"NO_INDEX": "1", "NO_BUILD_ISOLATION": "0", "NO_COMPILE": "0"}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    install = [
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--ignore-installed",
        f"git+file://{source}",
    ]
    subprocess.run([venv / "bin/python", *install], check=True)
    server.otherwise, saved = "Hi.", home / ".soba/update.json"

    def at_terminal(*flags):
        return soba.terminal(*flags, "task").read()

    (source / "src/soba/mark.txt").write_text("new")
    commit(source)
    soba("task")
    at_terminal("--no-update")
    assert not saved.exists()
    at_terminal()
    while not json.loads(saved.read_text())["latest"]:
        time.sleep(0.05)
    checked = saved.read_text()
    assert "soba update" in at_terminal()
    assert saved.read_text() == checked and not (packages / "soba/mark.txt").exists()

    done = cli("update")
    assert done.stdout.startswith("Updated from"), done.stderr
    assert (packages / "soba/mark.txt").exists() and "soba update" not in at_terminal()

    # A source that takes the connection and never answers holds nothing up.
    saved.unlink()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        record = next(packages.glob("soba_agent*/direct_url.json"))
        address = f"git://127.0.0.1:{silent.getsockname()[1]}/soba"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"url": address}))
        assert "Hi." in at_terminal()
        with silent.accept()[0] as connection:
            length = int(connection.recv(4, socket.MSG_WAITALL), 16)
            assert b"git-upload-pack" in connection.recv(length - 4, socket.MSG_WAITALL)
            connection.setblocking(False)
            with pytest.raises(BlockingIOError):  # it still waits, though the run is over
                connection.recv(1)
    assert "Cannot reach" in cli("update").stderr


def test_a_source_checkout_is_left_alone(soba, server, home):
    done = cli("update")
    assert done.returncode == 2 and "git pull" in done.stderr
    server.play("Hi.")
    assert "Hi." in soba.terminal("task").read() and not (home / ".soba/update.json").exists()
