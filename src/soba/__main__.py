"""The entry point for `python -m soba`."""

import sys

from soba.cli.main import main

sys.exit(main())
