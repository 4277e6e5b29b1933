"""What `soba config import` would add, in a few words, for the line that a session starts with."""

from soba.config.loader import Config
from soba.config_import.plan import find_setup, plan_import


def describe_pending(config: Config) -> list[str]:
    """List what an import would add or update now, in phrases such as "2 MCP servers".

    It changes nothing and never raises. Changes inside a skill that Soba has are not looked for.
    Check `locations.find_sources` first, as this module takes time to import.
    """
    try:
        return plan_import(find_setup(config, only_new_skills=True)).phrases("add", "update")
    except Exception:  # the import itself names the cause, and a session must still start
        return []
