"""Gives every test a scratch home, a scratch workspace and a clean environment."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from soba.core import secrets
from soba.models import client, discovery
from support.command import Soba
from support.server import ModelServer

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background job inherits an ignored SIGINT, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

NOBODY = "http://127.0.0.1:9"
FIRST_RELEASE = "4e33222c9e77443d5f878a176db158a2c59a9387"


def pytest_addoption(parser):
    parser.addoption("--installed", help="the virtual environment that tests/installed.py checks")


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    """Discovery is cached by address for the process, and a later test can get the same port."""
    discovery._cache.clear()
    monkeypatch.setattr(secrets, "_registered", ())


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The user's home folder. Soba's own is `.soba` inside it."""
    kept = {name: os.environ[name] for name in ("CI", "PYTEST_CURRENT_TEST") if name in os.environ}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for name in list(os.environ):
        monkeypatch.delenv(name)
    folder, temp = tmp_path / "home", tmp_path / "tmp"
    folder.mkdir()
    temp.mkdir()
    clean = {"PATH": path, "HOME": str(folder), "TMPDIR": str(temp), "LANG": "C.UTF-8"}
    # Whatever is not for loopback goes to a proxy that is not there, as does a look for a server.
    closed = {"HTTP_PROXY": NOBODY, "HTTPS_PROXY": NOBODY, "OLLAMA_HOST": NOBODY}
    closed |= {f"SOBA_{name}_URL": NOBODY for name in ("LMSTUDIO", "LLAMACPP", "VLLM")}
    # No cloud's library may ask this machine's metadata service for credentials.
    closed |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    closed |= {"AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential"}
    for name, value in (kept | clean | closed).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    folder = tmp_path / "workspace"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def brisk(monkeypatch):
    """Retries in this process pause for a hundredth of their usual time."""
    monkeypatch.setattr(client, "_JITTER", (0.01, 0.01))


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running


@pytest.fixture
def soba(server):
    """The installed command, and the Python API, pointed at `server`."""
    return Soba(server)


@pytest.fixture(scope="session")
def cluster():
    from support.servers import Nats, Postgres

    with Postgres() as postgres, Nats() as nats:
        yield postgres, nats


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def storage(request):
    """The keywords that put a `Hub` on each database in turn."""
    if request.param == "sqlite":
        return {}
    postgres, nats = request.getfixturevalue("cluster")
    return {"database": postgres.database(), "nats": nats.url}


@pytest.fixture(scope="session")
def old_release(tmp_path_factory):
    """The variables with which Python imports the first release in place of this one."""
    folder, root = tmp_path_factory.mktemp("release"), Path(__file__).parents[1]
    command = ["git", "-C", root, "archive", FIRST_RELEASE, "src"]
    if (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("The clone lacks the release's commit.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder / "src")}


@pytest.fixture
def new_page():
    """Opens a page of Chromium, each in a profile of its own."""
    from support.browser import chromium

    with chromium() as opener:
        yield opener


@pytest.fixture
def page(new_page):
    return new_page()
