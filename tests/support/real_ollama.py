"""Running a real model server, and downloading a model for it."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx2

from support.programs import need

# The download alone needs the user's network settings and cache.
_DOWNLOADER = dict(os.environ)
_DOWNLOAD = """
import sys
from huggingface_hub import snapshot_download
print(snapshot_download(sys.argv[1], allow_patterns=["*.json", "model.safetensors"]))
"""


def download(model):
    """Return the folder with a model from Hugging Face, which is downloaded once."""
    command = [sys.executable, "-c", _DOWNLOAD, model]
    return Path(subprocess.check_output(command, env=_DOWNLOADER, text=True).strip())


@contextlib.contextmanager
def serving(command, ready, env):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, **quiet) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx2.HTTPError):
                    if httpx2.get(ready, trust_env=False).is_success:
                        break
                time.sleep(0.2)
            assert process.poll() is None
            yield
        finally:
            process.terminate()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running_ollama(home):
    """Yield the environment of an Ollama with a free port, and with its models under `home`."""
    host = f"127.0.0.1:{free_port()}"
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "OLLAMA_HOST": host,
        "OLLAMA_NO_CLOUD": "1",
    }
    with serving([need("ollama"), "serve"], f"http://{host}/api/version", env):
        yield env
