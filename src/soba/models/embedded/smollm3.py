"""The pinned files, memory needs and chat template of SmolLM3, the default model."""

import struct
from importlib import resources
from pathlib import Path

from soba.models.embedded.download_cache import PinnedModelFile, PinnedModelRevision

PIN = PinnedModelRevision(
    "HuggingFaceTB/SmolLM3-3B",
    "a07cc9a04f16550a088caea529712d1d335b0ac1",
    (
        PinnedModelFile(
            "config.json",
            1_915,
            "c72b1031274ff4626e434d0019e88e95a767460135db9ee492eb80652b786af1",
        ),
        PinnedModelFile(
            "tokenizer.json",
            17_208_819,
            "7b6a500b662a34eb3f0374db856ba4ad7de4c81040571d78dc0d357238930005",
        ),
        PinnedModelFile(
            "model-00001-of-00002.safetensors",
            4_966_315_264,
            "e5eed4113a925264c33e3cdf76cd9f547c06a207ef2270914a7274a2bf685ffd",
        ),
        PinnedModelFile(
            "model-00002-of-00002.safetensors",
            1_183_919_744,
            "6c3ad90646457295723e4da5ee8afac47006e20407b122df5174693dd8d68a43",
        ),
    ),
)

CONVERTED_BYTES = 1_900_000_000

# The raw GGUF entry that names the architecture, which writers put first. It is matched as bytes
# because gguf's reader parses the whole vocabulary, which takes seconds.
_ARCHITECTURE = b"general.architecture" + struct.pack("<IQ", 8, 7) + b"smollm3"


def kv_cache_bytes(window: int) -> int:
    """Return the size of the key-value cache for a context of `window` tokens.

    Each token has a key and a value in 36 layers: 4 heads of 128 two-byte numbers.
    """
    return window * 2 * 36 * 4 * 128 * 2


def is_smollm3(gguf_file: Path) -> bool:
    """Whether a GGUF file's header declares the SmolLM3 architecture."""
    with gguf_file.open("rb") as file:
        return _ARCHITECTURE in file.read(4096)


def chat_template() -> str:
    """Read Soba's own Jinja chat template for SmolLM3, which puts the tools in the prompt."""
    return (resources.files("soba.models.embedded") / "smollm3.jinja").read_text("utf-8")
