"""The interface in tmux, which rewraps its rows and keeps a scrollback as the emulator does not."""

import shutil
import subprocess
import tempfile
import time

import pytest

from support.command import configure, defining
from support.script import Turn

pytestmark = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")


@pytest.fixture
def tmux():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short

        def run(*arguments):
            command = ["tmux", "-u", "-f", "/dev/null", "-S", f"{folder}/s", *arguments]
            return subprocess.check_output(command, encoding="utf-8")

        yield run
        run("kill-server")


@pytest.mark.slow
def test_the_live_area_leaves_no_copies(tmux, server):
    def until(wanted):
        deadline = time.monotonic() + 30
        while wanted not in (text := tmux("capture-pane", "-p", "-J", "-S", "-")):
            assert time.monotonic() < deadline, text
            time.sleep(0.05)
        return text

    configure(**defining(server.provider()))
    server.play(Turn("Finished line.\n" + "tail " * 45 + "end", ending="hang"))
    tmux("new-session", "-d", "-x", "100", "-y", "30", shutil.which("soba"), "-i", "Talk")
    until("end\n")
    for width in ("70", "45"):
        tmux("resize-window", "-x", width)
        time.sleep(0.5)
        tmux("send-keys", f"<{width}")
        text = until(f"<{width}")
        for once in ("Finished line.", "Esc cancels", "lab/scripted", "› Talk"):
            assert text.count(once) == 1, text
        assert "Starting" not in text and text.replace("\n", "").count("tail") <= 45, text
        assert text.count("tail") <= 4 * int(width) // 5, text
