"""What a model's name refers to."""

import re
from pathlib import Path

from msgspec import Struct

from soba.core.errors import ConfigError
from soba.system.files import resolve_path

DEFAULT_MODEL = "SmolLM3-3B"
DEFAULT_WINDOW = 16_384

_PART = r"\w[\w.+-]*"
_ON_HUB = re.compile(
    rf"(?P<repo>{_PART}/{_PART})(?::(?P<quant>{_PART})|/(?P<file>(?:{_PART}/)*{_PART}\.gguf))?",
    re.ASCII,
)
# A downloaded model's name, with its separators escaped, must fit in one file name.
_LONGEST_NAME = 200


class DefaultModel(Struct, frozen=True, tag=True):
    name: str = DEFAULT_MODEL


class HubModel(Struct, frozen=True, tag=True):
    name: str
    repo: str
    quant: str | None = None
    file: str | None = None


class LocalModel(Struct, frozen=True, tag=True):
    name: str
    path: str


Source = DefaultModel | HubModel | LocalModel


def parse(name: str) -> Source:
    """Tell the kinds apart by spelling alone, so no file in a workspace can pose as a hub's."""
    if name == DEFAULT_MODEL:
        return DefaultModel()
    is_path = name.startswith(("/", "./", "../", "~")) or (
        name.endswith(".gguf") and name.count("/") < 2
    )
    if is_path and "\0" not in name:
        return LocalModel(name, str(_gguf_file(resolve_path(name))))
    if len(name) <= _LONGEST_NAME and (found := _ON_HUB.fullmatch(name)):
        return HubModel(name, **found.groupdict())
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
