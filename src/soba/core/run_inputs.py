"""What an app gives a run besides its prompt."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from soba.core.input_files import InputFile
    from soba.core.output_spec import OutputSpec


class RunInputs(Struct, frozen=True, kw_only=True):
    """The files that one run starts with, and what the app wants back from it."""

    files: "tuple[InputFile, ...]" = ()
    output: "OutputSpec | None" = None
    keep_files: bool = False
    metadata: Mapping[str, str] = {}


NO_INPUTS = RunInputs()
