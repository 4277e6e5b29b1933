"""`--debug`: logging the tracebacks of failures that are caught and reported in a result."""

import logging

from soba.config.credentials import known_secrets
from soba.config.loader import Config
from soba.core.text import strip_control_characters


def show_tracebacks(config: Config) -> None:
    """Send Soba's debug log to stderr, with the configuration's secrets masked."""
    secrets = known_secrets(config)

    class ScrubbingFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return strip_control_characters(secrets.scrub(super().format(record)))

    handler = logging.StreamHandler()
    handler.setFormatter(ScrubbingFormatter())
    logger = logging.getLogger("soba")
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG)
