"""Signs one webhook as Standard Webhooks specifies, and posts it."""

import asyncio
import contextlib
import functools
import ssl
from datetime import UTC, datetime

import httpx2

from soba.config.extras import require_extra
from soba.core.errors import ConfigError
from soba.core.formatting import one_line
from soba.core.version import __version__
from soba.hub.webhook_queue import TIMEOUT_SECONDS, Delivery, Failure
from soba.models.retry_delay import delay_in_headers
from soba.system.http import httpx_proxy

_MAX_BODY_BYTES = 64 << 10
_BODY_SECONDS = 1

_ssl_context = functools.cache(httpx2.create_ssl_context)


async def post(delivery: Delivery) -> Failure | None:
    """Make one attempt at a delivery, and return None if the app accepted it."""
    try:
        response = await _request(delivery)
    except TimeoutError:
        return Failure(f"no answer in {TIMEOUT_SECONDS} s")
    except ConfigError as error:
        return Failure(one_line(str(error), 300))
    except (httpx2.ConnectError, ssl.SSLError) as error:
        return Failure(f"cannot connect: {one_line(str(error), 200)}")
    except Exception as error:
        # Whatever went wrong, it is retried on schedule. Its message could quote the URL.
        return Failure(f"the request failed: {type(error).__name__}")
    if response.is_success:
        return None
    reason = f"HTTP {response.status_code}"
    if response.is_redirect:
        reason += ", and redirects are not followed"
    return Failure(reason, response.status_code, delay_in_headers(response.headers) or 0)


async def _request(delivery: Delivery) -> httpx2.Response:
    # A client for each request, so that no cookie or connection is shared between apps.
    client = httpx2.AsyncClient(
        proxy=httpx_proxy(delivery.url),
        verify=_ssl_context(),
        trust_env=False,
        follow_redirects=False,
        timeout=None,
    )
    async with client:
        request = client.build_request(
            "POST", delivery.url, content=delivery.body, headers=_headers(delivery)
        )
        async with asyncio.timeout(TIMEOUT_SECONDS):
            response = await client.send(request, stream=True)
        await _discard_body(response)
    return response


def _headers(delivery: Delivery) -> dict[str, str]:
    require_extra("hub", "standardwebhooks")
    from standardwebhooks import Webhook

    now = datetime.now(UTC)
    body = delivery.body.decode()
    signatures = (Webhook(secret).sign(delivery.id, now, body) for secret in delivery.secrets)
    return {
        "Content-Type": "application/json",
        "User-Agent": f"soba/{__version__}",
        "webhook-id": delivery.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(signatures),
    }


async def _discard_body(response: httpx2.Response) -> None:
    """Read a short body, so that the app sees no broken connection. Only the status counts."""
    with contextlib.suppress(TimeoutError, httpx2.HTTPError, OSError):
        async with asyncio.timeout(_BODY_SECONDS):
            async for _ in response.aiter_raw():
                if response.num_bytes_downloaded > _MAX_BODY_BYTES:
                    break
