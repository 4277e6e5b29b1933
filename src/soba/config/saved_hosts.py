"""Adding a host to `network.allow` in the user's own configuration file."""

from soba.config.home import HomePaths
from soba.config.host_entries import parse_entry
from soba.config.setting_names import assign
from soba.config.user_file import editing_settings
from soba.config.validation import validate_settings


def save_allowed_host(home: HomePaths, entry: str) -> None:
    """Add `entry` to the file, unless it is there. Raises ConfigError or StorageError."""
    with editing_settings(home) as content:
        validate_settings(content, str(home.config_file))  # it may have been edited meanwhile
        listed = content.get("network", {}).get("allow", [])
        if parse_entry(entry) not in map(parse_entry, listed):
            assign(content, "network.allow", [*listed, entry])
