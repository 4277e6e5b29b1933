"""`soba acp`: serve an editor over the Agent Client Protocol."""

import argparse
import asyncio

from soba.cli.arguments import CommandParser, add_setting_flags, load_config
from soba.cli.debug import show_tracebacks
from soba.config.loader import Config


def main(arguments: list[str]) -> int:
    """Run `soba acp`, or only the setup wizard with `--set-up`, and return the exit code."""
    parser = CommandParser(
        prog="soba acp",
        description="Serve an editor on stdin and stdout. It names each session's workspace.",
    )
    parser.add_argument("--set-up", action="store_true", help="choose a model, and exit")
    add_setting_flags(parser)
    parsed = parser.parse_args(arguments)
    if parsed.set_up:
        from soba.cli.setup_wizard import run_setup_wizard

        run_setup_wizard(load_config(parsed))
        return 0

    # Loaded as each session opens, so that errors reach the editor and a fix needs no restart.
    def load_workspace_config(folder: str | None) -> Config:
        workspace = folder or parsed.workspace
        config = load_config(argparse.Namespace(**vars(parsed) | {"workspace": workspace}))
        if parsed.debug:
            show_tracebacks(config)
        return config

    from soba.acp.stdio import serve

    asyncio.run(serve(load_workspace_config))
    return 0
