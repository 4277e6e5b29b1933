"""Joining the session's network gives a command no power, and runs nothing that it can change."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from soba.sandbox.bubblewrap import Bubblewrap
from soba.sandbox.backend import SandboxUnavailable
from support.command import cli, notices
from support.sandbox import only_bubblewrap
from support.script import bash

pytestmark = only_bubblewrap

INTERPRETER = Path(sys.executable).resolve()


def test_the_kernels_settings_are_read_only_and_are_the_private_networks(soba):
    writable, interfaces = soba.use(
        bash("find /proc/sys/{kernel,net,vm} -type f -writable"), bash("ls /proc/sys/net/ipv4/conf")
    )
    assert writable == "[No output.]"
    assert "lo" in interfaces.split() and not any(n.startswith("e") for n in interfaces.split())
