"""Turning the keywords of one run into its `RunInputs`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from soba.core.run_inputs import RunInputs

if TYPE_CHECKING:
    from soba.session.input_files import FileContent


def with_run_keywords(
    inputs: RunInputs,
    files: "Mapping[str, FileContent] | None",
    output: Any,
    metadata: Mapping[str, str] | None,
) -> RunInputs:
    """Return `inputs` with each keyword that is given in place of its own. Raises ConfigError."""
    if files is not None:
        from soba.session.input_files import load_files

        inputs = replace(inputs, files=load_files(files))

    if output is not None:
        from soba.engine.output.types import output_spec

        inputs = replace(inputs, output=output_spec(output))

    if metadata is not None:
        from soba.core.run_metadata import validate_metadata

        inputs = replace(inputs, metadata=validate_metadata(metadata))
    return inputs
