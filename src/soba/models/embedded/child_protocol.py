"""The messages between Soba and the model's child process, each sent as one line of JSON."""

from typing import Protocol

from msgspec import Struct

from soba.models.embedded.model_source import ModelSource

# File names in the private folder, which is the child's working directory.
SOCKET_NAME = "model.sock"
LOG_NAME = "log"


class ServeModelRequest(Struct, frozen=True):
    """Tells the child which model to serve. `models` is the folder of the model cache."""

    source: ModelSource
    models: str
    context_window: int | None


class ModelServerProgress(Struct, frozen=True, tag="Progress"):
    """The child's current stage, with the bytes done and in total if they are known."""

    message: str
    done: int | None = None
    total: int | None = None


class ModelServerReady(Struct, frozen=True, tag="Ready"):
    """The child's report that it is serving, with the actual context window."""

    context_window: int


class ModelServerFailed(Struct, frozen=True, tag="Failed"):
    """The child's report that it cannot start, with a ModelError's code and message."""

    code: str
    message: str


ChildReport = ModelServerProgress | ModelServerReady | ModelServerFailed


class ProgressCallback(Protocol):
    """A function that reports progress. It may be called at any rate."""

    def __call__(self, message: str, done: int | None = None, total: int | None = None) -> None:
        """Report a step, and how much of it is done if that is known."""
