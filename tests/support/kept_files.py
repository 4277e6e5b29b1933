"""Asking a result for a file that it must not give."""

import pytest

import soba


def refusal(result, path):
    """The code of the error that reading `path` raises."""
    with pytest.raises(soba.SobaError) as raised:
        result.read_file(path)
    return raised.value.code
