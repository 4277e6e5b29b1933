"""Running a GGUF file: the real engine, on a tiny model."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import soba
from support import tiny_model
from support.command import cli, configure, events_of, write_json
from support.hub_mirror import HubMirror

EMBEDDED = ("--provider", "embedded")
# The tiny model never stops by itself, so a run that reaches it ends at this limit.
BRIEF = ("--max-output-tokens", 4)
REAL_MODELS = os.environ.get("SOBA_TEST_MODELS") and Path(os.environ["SOBA_TEST_MODELS"]).resolve()
README_TASK = "Create hello.py that prints a greeting, then run it with python3"


@pytest.fixture
def tiny(tmp_path):
    return tiny_model.write_gguf(tmp_path / "tiny.gguf")


@pytest.fixture
def hub(monkeypatch):
    with HubMirror() as mirror:
        monkeypatch.setenv("HF_ENDPOINT", mirror.url)
        yield mirror


def session_on(model):
    overrides = {"provider": "embedded", "model": str(model), "maxOutputTokens": 4}
    return soba.open_session(overrides=overrides)


def processes():
    """The parent and the command line of each live process, by its id."""
    listing = subprocess.check_output(["ps", "-Aww", "-o", "pid=,ppid=,stat=,args="], text=True)
    rows = (line.split(None, 3) for line in listing.splitlines())
    return {int(row[0]): (int(row[1]), row[-1]) for row in rows if not row[2].startswith("Z")}


def engines(parent=None):
    """The private folder of each model process that `parent` started, by the process's id."""
    return {
        pid: Path(command.partition("embedded.child ")[2])
        for pid, (ppid, command) in processes().items()
        if ppid == (parent or os.getpid()) and "embedded.child " in command
    }


def wait_for_end(pid):
    while pid in processes():
        time.sleep(0.02)


@pytest.mark.slow
def test_a_file_runs_by_its_path_with_no_key_and_no_network(hub, home, workspace):
    tiny_model.write_gguf(workspace / "tiny.gguf")
    done = cli(*EMBEDDED, *BRIEF, "--model", "./tiny.gguf", "--json", "hi")
    events = events_of(done)
    result = events[-1]["result"]
    assert result["error"]["code"] == "output_limit", done.stderr
    assert "".join(e["text"] for e in events if e["type"] == "text_delta") == result["text"] != ""
    assert (result["usage"]["output_tokens"], result["cost"]) == (4, 0)
    assert not hub.received and not (home / ".soba/models").exists()


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("./missing.gguf", "There is no model file at"),
        ("notes.gguf", "is not a GGUF file"),
        ("gpt-5", "has no model 'gpt-5'"),
        ("lab/tiny/../../up.gguf", "has no model"),
    ],
)
def test_a_bad_name_or_file_is_refused_before_the_run(name, complaint, workspace):
    (workspace / "notes.gguf").write_text("Not a model.")
    with pytest.raises(soba.ConfigError, match=complaint):
        soba.run("hi", overrides={"provider": "embedded", "model": name})


def test_a_damaged_file_fails_with_the_engines_reason(tiny):
    tiny.write_bytes(tiny.read_bytes()[:-1000])
    done = cli(*EMBEDDED, "--model", tiny, "hi")
    assert done.returncode == 1
    assert f"Cannot load {tiny}" in done.stderr and "file bounds" in done.stderr


@pytest.mark.parametrize("model", ["lab/tiny", "./tiny.gguf"])
def test_a_workspace_cannot_have_a_model_downloaded_or_loaded(model, hub, workspace):
    hub.publish("lab/tiny", {"tiny.gguf": tiny_model.write_gguf("tiny.gguf").read_bytes()})
    configure(provider="embedded")
    write_json(workspace / ".soba/config.json", {"model": model})
    done = cli("hi")
    assert done.returncode == 2 and f"pass: --model {model}" in done.stderr
    assert not hub.received


@pytest.mark.parametrize("asked", [{"provider": "embedded"}, {"model": "embedded/SmolLM3-3B"}])
def test_a_workspace_cannot_choose_the_provider(asked, hub, home, workspace):
    write_json(workspace / ".soba/config.json", asked)
    assert cli("hi").returncode == 2
    assert not hub.received and not (home / ".soba/models").exists()


@pytest.mark.slow
def test_a_session_keeps_one_process_and_its_cache_and_replaces_a_dead_one(tiny):
    async def scenario():
        async with session_on(tiny) as session:
            first = await session.run("hi")
            [(pid, private)] = engines().items()
            assert private.stat().st_mode & 0o777 == 0o700
            second = await session.run("again")
            assert second.usage.cached_tokens >= first.usage.input_tokens > 0
            assert list(engines()) == [pid]

            os.kill(pid, signal.SIGKILL)
            wait_for_end(pid)
            assert (await session.run("and now")).status == "failed"
            assert (await session.run("and now")).text
        assert not engines() and not private.exists()

    asyncio.run(scenario())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_gets_no_keys_and_stays_out_of_the_workspace(tiny, monkeypatch):
    for name in ("SOBA_API_KEY", "OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "LAB_PASSWORD"):
        monkeypatch.setenv(name, "not-for-the-engine")

    async def scenario():
        async with session_on(tiny) as session:
            await session.run("hi")
            [(pid, private)] = engines().items()
            environment = Path(f"/proc/{pid}/environ").read_text()
            assert "HOME=" in environment and "not-for-the-engine" not in environment
            assert Path(f"/proc/{pid}/cwd").resolve() == private

    asyncio.run(scenario())


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
def test_the_process_ends_with_soba(ending, tiny):
    command = ["soba", *EMBEDDED, "--model", tiny, "--json", "hi"]
    # The events of a whole reply overfill the pipe, so the run lasts until they are read.
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as run:
        next(line for line in run.stdout if b'"text_delta"' in line)
        [(pid, private)] = engines(run.pid).items()
        run.send_signal(ending)
        run.communicate()
    assert run.returncode == (130 if ending == signal.SIGINT else -signal.SIGKILL)
    wait_for_end(pid)
    assert not private.exists()


@pytest.mark.slow
def test_cancelling_a_run_ends_its_download(hub, tiny):
    hub.publish("lab/tiny", {"tiny.gguf": tiny.read_bytes()})
    hub.faults.append("hang")

    async def scenario():
        async with session_on("lab/tiny") as session:
            seen = []

            def cancel(event):
                if event.type == "notice" and event.total:
                    seen.extend(engines())
                    session.cancel()

            assert (await session.run("hi", on_event=cancel)).status == "cancelled"
            assert seen and not engines()

    asyncio.run(scenario())


@pytest.mark.real_models
@pytest.mark.timeout(1200)
def test_the_default_model_does_the_readmes_task(home, workspace):
    """SOBA_TEST_MODELS names a `models` folder in which the default model is ready."""
    if not REAL_MODELS:
        pytest.skip("SOBA_TEST_MODELS is not set")
    (home / ".soba").mkdir(mode=0o700)
    (home / ".soba/models").symlink_to(REAL_MODELS)
    done = subprocess.run(
        ["soba", *EMBEDDED, "--json", README_TASK], input="", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    events = events_of(done)
    tools = [event for event in events if event["type"] == "tool_finished"]
    assert [(tool["name"], tool["is_error"]) for tool in tools] == [
        ("write", False),
        ("bash", False),
    ]
    assert (workspace / "hello.py").is_file()
    assert tools[1]["exit_code"] == 0 and "hello" in tools[1]["text"].lower()
    assert events[-1]["result"]["text"]
    first, *later = (event["usage"] for event in events if event["type"] == "usage")
    assert all(usage["cached_tokens"] >= first["input_tokens"] for usage in later)
