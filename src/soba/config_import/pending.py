"""What `soba config import` would add, for the line that a session starts with."""

from soba.config.loader import Config
from soba.config_import.plan import find_setup, plan_import


def count_pending(config: Config) -> dict[str, int]:
    """Count what an import would add or update now, by nouns such as "MCP server".

    It changes nothing and never raises. Changes inside a skill that Soba has are not looked for.
    Check `locations.find_sources` first, as this module takes time to import.
    """
    try:
        return plan_import(find_setup(config, only_new_skills=True)).counts("add", "update")
    except Exception:  # the import itself names the cause, and a session must still start
        return {}
