"""A private temporary folder whose path is short enough for a Unix socket."""

import os
import tempfile

_MAX_TEMP_PATH_BYTES = 75  # a socket's whole path has to fit in 104 bytes


def socket_folder() -> "tempfile.TemporaryDirectory[str]":
    """Create the folder, for names of a few characters."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES else "/tmp"
    return tempfile.TemporaryDirectory(prefix="soba-", dir=parent)
