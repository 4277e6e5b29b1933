"""`soba update`: install the latest commit of the source that this copy came from."""

import importlib.util
import subprocess
import sys

from soba.cli.arguments import CommandParser
from soba.cli.update_check import UpdateError, install_source, latest_commit
from soba.core.errors import ConfigError


def main(arguments: list[str]) -> int:
    """Install an update, or with `--check` only report one, and return the exit code."""
    parser = CommandParser(
        prog="soba update", description="Update Soba from the git URL that it came from."
    )
    parser.add_argument("--check", action="store_true", help="only say whether there is an update")
    parsed = parser.parse_args(arguments)
    if not (source := install_source()):
        raise ConfigError(
            "This copy was not installed from a git URL, so it is left alone. "
            "In a checkout, run `git pull`; otherwise install a newer wheel."
        )
    installed, latest = source.vcs_info.commit_id, latest_commit(source)
    if installed == latest:
        print(f"Soba is up to date, at {installed[:10]}.")
    elif parsed.check:
        print(f"There is an update, from {installed[:10]} to {latest[:10]}. Run: soba update")
    else:
        _install(source.requirement)
        print(f"Updated from {installed[:10]} to {latest[:10]}.")
    return 0


def _install(requirement: str) -> None:
    """Reinstall Soba from its git URL, never by name: that name on PyPI is another project's."""
    if importlib.util.find_spec("pip"):
        pip = [sys.executable, "-P", "-m", "pip", "install", "--quiet"]
        # Dependencies first, so that a failure leaves a copy that runs. The version number need
        # not have changed, and pip would then keep what it has.
        commands = [pip, [*pip, "--force-reinstall", "--no-deps"]]
    else:
        commands = [
            [
                "uv",
                "pip",
                "install",
                "--python",
                sys.executable,
                "--reinstall-package",
                "soba-agent",
            ]
        ]
    for command in commands:
        if code := subprocess.run([*command, requirement], cwd="/").returncode:
            raise UpdateError(f"The installer failed, with exit code {code}.")
