"""The embedded provider: a model that runs on this machine, with no key or server to set up.

Only the child process imports llama.cpp, numpy and huggingface_hub, so importing this package is
cheap.
"""

from soba.models.embedded.download_cache import downloaded
from soba.models.embedded.model_source import DEFAULT_MODEL, DEFAULT_WINDOW
from soba.models.embedded.process import EmbeddedServer, check, serve

__all__ = ["DEFAULT_MODEL", "DEFAULT_WINDOW", "EmbeddedServer", "check", "downloaded", "serve"]
