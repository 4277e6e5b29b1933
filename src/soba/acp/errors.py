"""Soba's failures as JSON-RPC errors. Editors show only the `message`, so it must be complete."""

import contextlib
import logging
from collections.abc import Iterator

from acp import RequestError

from soba.core.errors import NothingConfigured, SobaError
from soba.core.secrets import Secrets
from soba.core.text import replace_surrogates

_AUTH_REQUIRED, _INVALID_PARAMS, _INTERNAL = -32000, -32602, -32603
_RPC_CODES = {"auth": _AUTH_REQUIRED} | dict.fromkeys(
    ("config", "session", "no_runtime"), _INVALID_PARAMS
)


def request_error(code: str, message: str) -> RequestError:
    """Build the JSON-RPC error for one of Soba's error codes, which goes in its `data`."""
    return RequestError(
        _RPC_CODES.get(code, _INTERNAL), replace_surrogates(message), {"code": code}
    )


@contextlib.contextmanager
def translate_errors(secrets: Secrets | None = None) -> Iterator[None]:
    """Re-raise any exception as a RequestError, with `secrets` masked.

    The SDK would send and log any other exception with its keys showing.
    """
    scrub = (secrets or Secrets()).scrub
    try:
        yield
    except SobaError as error:
        code = "auth" if isinstance(error, NothingConfigured) else error.code
        raise request_error(code, scrub(str(error))) from None
    except Exception as error:
        logging.getLogger("soba").debug("A request failed", exc_info=True)
        message = f"Soba has a fault: {error!r}. Run with --debug to see where."
        raise request_error("internal", scrub(message)) from None
