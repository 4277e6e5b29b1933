"""`soba acp`: serve an editor over the Agent Client Protocol."""

import argparse
import asyncio

from soba.cli.arguments import Parser, add_settings, configuration
from soba.cli.debug import show_tracebacks
from soba.config.loader import Config


def main(arguments: list[str]) -> int:
    parser = Parser(
        prog="soba acp",
        description="Serve an editor on stdin and stdout. It names each session's workspace.",
    )
    parser.add_argument("--set-up", action="store_true", help="choose a model, and exit")
    add_settings(parser)
    parsed = parser.parse_args(arguments)
    if parsed.set_up:
        from soba.cli.set_up import dialogue

        dialogue(configuration(parsed))
        return 0

    # Read as each session opens, so that the editor hears of a fault and a fix needs no restart.
    def configure(folder: str | None) -> Config:
        workspace = folder or parsed.workspace
        config = configuration(argparse.Namespace(**vars(parsed) | {"workspace": workspace}))
        if parsed.debug:
            show_tracebacks(config)
        return config

    from soba.acp.stdio import serve

    asyncio.run(serve(configure))
    return 0
