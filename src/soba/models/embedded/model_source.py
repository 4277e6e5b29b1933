"""Parsing an embedded model's name into its source: the default, Hugging Face or a local file."""

import re
from pathlib import Path

from msgspec import Struct

from soba.core.errors import ConfigError
from soba.system.files import resolve_path

DEFAULT_MODEL = "SmolLM3-3B"
DEFAULT_WINDOW = 16_384

_PART = r"\w[\w.+-]*"
_HUGGING_FACE_NAME = re.compile(
    rf"(?P<repo>{_PART}/{_PART})(?::(?P<quant>{_PART})|/(?P<file>(?:{_PART}/)*{_PART}\.gguf))?",
    re.ASCII,
)
# A downloaded model's name, with its separators escaped, must fit in one file name.
_MAX_NAME_CHARS = 200


class DefaultEmbeddedModel(Struct, frozen=True, tag=True):
    """The default model, which is downloaded as safetensors and converted to GGUF."""

    name: str = DEFAULT_MODEL


class HuggingFaceModel(Struct, frozen=True, tag="HubModel"):
    """A GGUF model in a Hugging Face repository, optionally narrowed to a quantisation or file."""

    name: str
    repo: str
    quant: str | None = None
    file: str | None = None


class LocalModelFile(Struct, frozen=True, tag=True):
    """A GGUF file on this machine."""

    name: str
    path: str


ModelSource = DefaultEmbeddedModel | HuggingFaceModel | LocalModelFile


def parse_model_name(name: str) -> ModelSource:
    """Return the source that a model's name refers to, or raise ConfigError.

    Spelling alone decides the kind, so no file in a workspace can pose as a Hugging Face model.
    """
    if name == DEFAULT_MODEL:
        return DefaultEmbeddedModel()
    is_path = name.startswith(("/", "./", "../", "~")) or (
        name.endswith(".gguf") and name.count("/") < 2
    )
    if is_path and "\0" not in name:
        return LocalModelFile(name, str(_gguf_file(resolve_path(name))))
    if len(name) <= _MAX_NAME_CHARS and (found := _HUGGING_FACE_NAME.fullmatch(name)):
        return HuggingFaceModel(name, **found.groupdict())
    raise ConfigError(
        f"The embedded provider has no model {name!r}. Use {DEFAULT_MODEL}, the path of a GGUF "
        "file, or a GGUF on Hugging Face as owner/repo, owner/repo:QUANT or owner/repo/file.gguf."
    )


def _gguf_file(path: Path) -> Path:
    try:
        if not path.is_file():
            raise ConfigError(f"There is no model file at {path}.")
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ConfigError(f"Cannot read the model file {path}: {error.strerror}.") from error
    if magic != b"GGUF":
        raise ConfigError(f"{path} is not a GGUF file, the only kind that the engine loads.")
    return path
