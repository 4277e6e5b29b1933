"""The part of `soba doctor` about the toolchain variables that commands do not get."""

import textwrap

from soba.config.withheld_variables import WithheldVariables


def format_withheld_variables(withheld: WithheldVariables) -> list[str]:
    """The lines of the report."""
    if not withheld.names:
        return ["Environment: no well-known toolchain variable needs to be passed"]
    lines = ["Environment: these are set, but commands do not get them:"]
    lines += [f"  {line}" for line in textwrap.wrap(", ".join(withheld.names), 96)]
    if withheld.configure:
        return [*lines, "  To pass them:", f"    {withheld.configure}"]
    return [*lines, "  To pass them, add them to `commandEnv` in the --config file."]
