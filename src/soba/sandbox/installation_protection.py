"""Stopping commands from changing the code that Soba itself runs and imports unsandboxed.

This matters only when Soba lies in a writable folder, as in a project's own virtual environment.
"""

import os
import sys
from collections.abc import Sequence
from functools import lru_cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

import msgspec

PACKAGE_FOLDER = Path(__file__).parent.parent
_LIBRARIES = Path(msgspec.__file__).parent.parent


@lru_cache(maxsize=16)
def installation_paths_in(folders: tuple[Path, ...]) -> tuple[Path, ...]:
    """List the outermost parts of Soba's Python environment inside `folders`, and links to them.

    A source checkout is not among them, as it may be the very project that is being edited.
    """
    parts = [sys.prefix, sys.base_prefix, str(_LIBRARIES), os.path.dirname(os.__file__)]
    # These decide when the environment is the workspace itself, which has to stay writable.
    parts += [os.path.dirname(sys.executable), os.path.join(sys.prefix, "pyvenv.cfg")]
    found = set()
    for part in filter(Path.exists, map(Path, parts)):
        links = filter(Path.is_symlink, (part, *part.parents))
        found |= {part.resolve(), *(link.parent.resolve() / link.name for link in links)}
    found = {path for path in found if _inside(path, folders)}
    found -= {path for path in found for folder in folders if folder.is_relative_to(path)}
    return tuple(sorted(path for path in found if found.isdisjoint(path.parents)))


def source_in(folders: Sequence[Path]) -> Path | None:
    """Return the folder of Soba's own package, if it overlaps one of `folders`."""
    package = PACKAGE_FOLDER.resolve()
    around = any(folder.is_relative_to(package) for folder in folders)
    return package if around or _inside(package, folders) else None


def freeze_imports(folders: tuple[Path, ...]) -> None:
    """Stop later imports from finding what is written to `folders`, for the rest of the process."""
    if source_in(folders) and not any(
        isinstance(finder, _FrozenFinder) for finder in sys.meta_path
    ):
        sys.meta_path.insert(0, _FrozenFinder())
    # `python -m` and PYTHONPATH put the project on the path. An app that embeds Soba may need it.
    if "soba.cli.main" in sys.modules:
        needed = (_LIBRARIES.resolve(), *installation_paths_in(folders))
        for entry in list(sys.path):
            real = Path(entry).resolve()
            if _inside(real, folders) and not _inside(real, needed):
                sys.path.remove(entry)


def _inside(path: Path, folders: Sequence[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


class _FrozenLoader(SourceFileLoader):
    """Loads a module from source that was read earlier."""

    source = b""

    def get_code(self, fullname: str) -> CodeType:
        """Compile the saved source. `__pycache__` is ignored, being as writable as the source."""
        return compile(self.source, self.path, "exec", dont_inherit=True)


class _FrozenFinder:
    """Finds Soba's modules as they were when this was made, however late they are imported."""

    def __init__(self) -> None:
        self._loaders = {}
        for file in filter(Path.is_file, PACKAGE_FOLDER.rglob("*.py")):
            parts = file.relative_to(PACKAGE_FOLDER.parent).with_suffix("").parts
            name = ".".join(parts).removesuffix(".__init__")
            self._loaders[name] = loader = _FrozenLoader(name, str(file))
            loader.source = file.read_bytes()

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Find a saved module, and refuse any module of Soba's that was added since."""
        if loader := self._loaders.get(name):
            return spec_from_file_location(name, loader.path, loader=loader)
        if name.startswith("soba."):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return None
