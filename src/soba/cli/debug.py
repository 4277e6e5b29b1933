"""`--debug`: the tracebacks of failures that end in a result, with keys hidden."""

import logging

from soba.config.credentials import known_secrets
from soba.config.loader import Config
from soba.core.text import strip_control_characters


def show_tracebacks(config: Config) -> None:
    secrets = known_secrets(config)

    class Scrubbed(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return strip_control_characters(secrets.scrub(super().format(record)))

    handler = logging.StreamHandler()
    handler.setFormatter(Scrubbed())
    logger = logging.getLogger("soba")
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG)
