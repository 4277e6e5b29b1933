"""Running llama.cpp's server on a GGUF file."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import httpx2
import xllamacpp  # type: ignore[import-untyped]

from soba.core.errors import ModelError
from soba.models.embedded import smollm3
from soba.models.embedded.child_protocol import LOG_NAME, SOCKET_NAME
from soba.models.embedded.model_source import DefaultEmbeddedModel, LocalModelFile, ModelSource
from soba.models.embedded.resource_checks import require_memory

_ERRORS_ONLY = 1


@contextlib.contextmanager
def run_server(
    source: ModelSource, files: list[Path], window: int, private_dir: Path
) -> Iterator[int]:
    """Serve the model on the socket in `private_dir`, and yield the actual context window.

    That is less than `window` for a model that was trained on less.
    """
    kv_cache = smollm3.kv_cache_bytes(window) if isinstance(source, DefaultEmbeddedModel) else 0
    require_memory(source.name, sum(file.stat().st_size for file in files) + kv_cache)
    try:
        server = xllamacpp.Server(_parameters(files[0], window, private_dir / SOCKET_NAME))
    except RuntimeError as error:
        message = f"Cannot load {files[0]}: {_first_error(private_dir / LOG_NAME) or error}."
        if not isinstance(source, LocalModelFile):
            message += " If the file is damaged, delete it to download it again."
        raise ModelError("engine", message) from error
    with httpx2.Client(
        transport=httpx2.HTTPTransport(uds=str(private_dir / SOCKET_NAME))
    ) as client:
        properties = client.get("http://localhost/props", timeout=60).raise_for_status().json()
    yield min(window, properties["default_generation_settings"]["n_ctx"])
    del server  # the server runs for as long as this reference lives


def _parameters(file: Path, window: int, socket: Path) -> object:
    parameters = xllamacpp.CommonParams()
    parameters.model.path = str(file)
    parameters.hostnames = [str(socket)]
    parameters.n_ctx = window
    parameters.n_parallel = 1
    parameters.cpuparams.n_threads = parameters.cpuparams_batch.n_threads = _threads()
    parameters.verbosity = _ERRORS_ONLY
    parameters.ui = False
    parameters.endpoint_slots = False
    # The one slot keeps the conversation cached; copies of older prompts would take up to 8 GiB.
    parameters.cache_ram_mib = 0
    # A small model that samples wanders off the tool-call format. A request can ask otherwise.
    parameters.sampling.temp = 0.0
    parameters.sampling.user_sampling_config = (
        xllamacpp.common_params_sampling_config.COMMON_PARAMS_SAMPLING_CONFIG_TEMP
    )
    parameters.use_jinja = True
    if smollm3.is_smollm3(file):
        parameters.chat_template = smollm3.chat_template()
    return parameters


def _threads() -> int:
    """Choose a thread count, erring low.

    Threads wait for one another at each step, so one too many costs more than one too few.
    """
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(min(usable, 4), usable // 2)


def _first_error(log: Path) -> str:
    """Return the first error in the log, which is the cause; later ones are its callers'."""
    found = re.search(r"^[\d.]+ E (?:\w+: )?(.+)", log.read_text(errors="replace"), re.MULTILINE)
    return found[1].strip().rstrip(".")[:300] if found else ""
