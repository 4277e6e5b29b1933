"""Soba's failures as JSON-RPC errors. Editors show the `message`, so that says it all."""

import contextlib
import logging
from collections.abc import Iterator

from acp import RequestError
from soba.core.errors import NothingConfigured, SobaError
from soba.core.secrets import Secrets
from soba.core.text import replace_surrogates

_AUTH_REQUIRED, _INVALID_PARAMS, _INTERNAL = -32000, -32602, -32603
_NUMBERS = {"auth": _AUTH_REQUIRED} | dict.fromkeys(
    ("config", "session", "no_runtime"), _INVALID_PARAMS
)


def failure(code: str, message: str) -> RequestError:
    return RequestError(_NUMBERS.get(code, _INTERNAL), replace_surrogates(message), {"code": code})


@contextlib.contextmanager
def explained(secrets: Secrets | None = None) -> Iterator[None]:
    """Let only a RequestError out: the SDK would send and log any other with its keys showing."""
    scrub = (secrets or Secrets()).scrub
    try:
        yield
    except SobaError as error:
        code = "auth" if isinstance(error, NothingConfigured) else error.code
        raise failure(code, scrub(str(error))) from None
    except Exception as error:
        logging.getLogger("soba").debug("A request failed", exc_info=True)
        message = f"Soba has a fault: {error!r}. Run with --debug to see where."
        raise failure("internal", scrub(message)) from None
