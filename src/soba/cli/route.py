"""`soba route`: which runtime a run would get, and why not the others."""

import asyncio
from typing import get_args

from soba.cli.arguments import CommandParser, add_setting_flags, load_config, split_list
from soba.cli.output import print_json
from soba.cli.table import print_table
from soba.core.models import CostClass
from soba.routing.match import match
from soba.routing.requests import parse_requirements
from soba.runtimes.detection import detect


def main(arguments: list[str]) -> int:
    """Print the ranked runtimes and the rejected ones. The exit code is 1 if none matches."""
    parser = CommandParser(
        prog="soba route",
        description="Match a request against this machine, running nothing. Lists are separated\n"
        "by commas, best first. --model and --max-cost count too. Exits with 1 if nothing matches.",
    )
    classes = ", ".join(get_args(CostClass))
    lists = {
        "--accept": f"of {classes}; by default the first two",
        "--runtimes": "only these",
        "--needs": "of files, shell, vision",
    }
    for flag, summary in lists.items():
        parser.add_argument(flag, action="extend", type=split_list, metavar="LIST", help=summary)
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_setting_flags(parser, hidden=True)
    parsed = parser.parse_args(arguments)
    model, runtime, parsed.model, parsed.runtime = parsed.model, parsed.runtime, None, None
    config = load_config(parsed)
    requirements = parse_requirements(
        accept=parsed.accept,
        runtimes=parsed.runtimes or (runtime and split_list(runtime)),
        needs=parsed.needs,
        model=model,
        max_cost=config.settings.max_cost,
    )
    route = match({"": asyncio.run(detect(config, search=True))}, requirements)
    if parsed.json:
        print_json(route, indent=2)
    else:
        rows = [
            (str(rank), choice.runtime, f"{choice.model or 'Auto'} ({choice.cost_class})")
            for rank, choice in enumerate(route.choices, 1)
        ]
        rows += [("-", one.runtime, one.reason) for one in route.passed_over]
        print_table(("RANK", "RUNTIME", "MODEL, OR WHY NOT"), rows)
    return 0 if route.choices else 1
