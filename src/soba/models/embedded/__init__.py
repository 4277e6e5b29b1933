"""A model that runs on this machine, with no key and no server to start.

Only the child process imports the engine, numpy and the hub's client; this package's own import
is cheap.
"""

from soba.models.embedded.model_cache import downloaded
from soba.models.embedded.names import DEFAULT_MODEL, DEFAULT_WINDOW
from soba.models.embedded.process import Served, check, serve

__all__ = ["DEFAULT_MODEL", "DEFAULT_WINDOW", "Served", "check", "downloaded", "serve"]
