"""The part of `soba doctor` about the toolchain variables that commands do not get."""

import textwrap

from soba.config.withheld_variables import WithheldVariables


def format_withheld_variables(withheld: WithheldVariables) -> list[str]:
    """The lines of the report."""
    if not (withheld.names or withheld.with_credentials):
        return ["Environment: no well-known toolchain variable needs to be passed"]
    lines = ["Environment: these are set, but commands do not get them:"]
    lines += [f"  {line}" for line in textwrap.wrap(", ".join(withheld.names), 96)]
    if withheld.configure:
        lines += ["  To pass them:", f"    {withheld.configure}"]
    elif withheld.names:
        lines.append("  To pass them, add them to `commandEnv` in the --config file.")
    lines += [
        f"  {name} seems to hold a credential. Add it to `commandEnv` only if the model may see it."
        for name in withheld.with_credentials
    ]
    return lines
