"""Downloading the catalogue and saving its profiles, which only `soba models --refresh` does."""

import asyncio
from datetime import UTC, datetime

import httpx2

from soba.config.endpoint import redact_url
from soba.config.providers import env_value
from soba.core.version import __version__
from soba.models.catalogue import CatalogueError
from soba.models.catalogue.litellm_table import ConvertedTable, convert_table
from soba.models.catalogue.updates import CatalogueChanges, apply_update, compare, encode_profiles
from soba.models.profiles import (
    MAX_FILE_BYTES,
    Profile,
    Profiles,
    all_profiles,
    refreshed_file,
    shipped_date,
    shipped_profiles,
)
from soba.system.files import make_private_dir, replace_file
from soba.system.http import httpx_proxy_options

_DEFAULT_URL = (
    "https://raw.githubusercontent.com/BerriAI/litellm/main/model_prices_and_context_window.json"
)
_MAX_DOWNLOAD_BYTES = 32 << 20
_MAX_REDIRECTS = 5
_IDLE_SECONDS = 20
_TOTAL_SECONDS = 120
_MAX_PRICE_CUT = 200


def catalogue_url() -> str:
    """The catalogue's address: LiteLLM's own, or a mirror's."""
    return env_value("SOBA_CATALOGUE_URL") or _DEFAULT_URL


async def refresh_profiles(url: str) -> CatalogueChanges:
    """Update the saved profiles from `url`. After a CatalogueError they are as they were."""
    now = datetime.now(UTC).replace(microsecond=0)
    table = convert_table(await _download(url), now.date())
    _skip_collapsed_prices(table)
    before = all_profiles()
    after = apply_update(before, table.profiles)
    # A clock that is behind must not make this download look older than the release.
    content = encode_profiles(_unlike_shipped(after), max(now, shipped_date()), redact_url(url))
    if len(content) > MAX_FILE_BYTES:
        raise CatalogueError(f"its profiles take more than {MAX_FILE_BYTES >> 20} MiB")
    path = refreshed_file()
    try:
        make_private_dir(path.parent)
        replace_file(path, content)
    except OSError as error:
        raise CatalogueError(f"{path} cannot be written ({error.strerror})") from error
    return compare(before, after, table.skipped)


def _skip_collapsed_prices(table: ConvertedTable) -> None:
    """Skip each model whose price looks to be in the wrong unit, and would defeat a cost limit."""
    for provider, shipped in shipped_profiles().items():
        models = table.profiles.get(provider, {})
        for model in sorted(shipped.keys() & models.keys()):
            pairs = zip(_base_prices(shipped[model]), _base_prices(models[model]), strict=True)
            if any(old and new and old / new > _MAX_PRICE_CUT for old, new in pairs):
                del models[model]
                table.skipped[f"{provider}/{model}"] = (
                    f"its price is over {_MAX_PRICE_CUT} times lower than the shipped one"
                )


def _base_prices(profile: Profile) -> tuple[float | None, ...]:
    chat = (profile.pricing.input, profile.pricing.output) if profile.pricing else (None, None)
    return *chat, profile.embedding.price if profile.embedding else None


def _unlike_shipped(profiles: Profiles) -> Profiles:
    """Leave out what Soba ships with, as every start-up reads and checks the whole saved file."""
    shipped = shipped_profiles()
    return {
        name: {m: new for m, new in models.items() if new != shipped.get(name, {}).get(m)}
        for name, models in profiles.items()
    }


async def _download(url: str) -> bytes:
    try:
        async with asyncio.timeout(_TOTAL_SECONDS):
            return await _follow_redirects(httpx2.URL(url))
    except (TimeoutError, httpx2.TimeoutException) as error:
        raise CatalogueError("it took too long") from error
    except (httpx2.InvalidURL, UnicodeError) as error:
        raise CatalogueError("that is not a valid URL") from error
    except (httpx2.HTTPError, OSError) as error:
        raise CatalogueError(f"the download failed ({redact_url(str(error))})") from error


async def _follow_redirects(url: httpx2.URL) -> bytes:
    """Download `url`, with a client for each redirect, as another host may need another proxy."""
    for _ in range(_MAX_REDIRECTS + 1):
        if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 1 << 16:
            raise CatalogueError("that is not an http:// or https:// URL")
        # The context is explicit so that SSL_CERT_FILE also holds for a mirror on this machine.
        options = httpx_proxy_options(str(url))
        options["verify"] = httpx2.create_ssl_context()
        async with (
            httpx2.AsyncClient(**options, timeout=_IDLE_SECONDS) as client,
            client.stream("GET", url, headers={"User-Agent": f"soba/{__version__}"}) as response,
        ):
            if not response.has_redirect_location:
                return await _read(response)
        target = url.join(response.headers["location"])
        if url.scheme == "https" and target.scheme != "https":
            raise CatalogueError("it redirects to an address that is not encrypted")
        url = target
    raise CatalogueError("it redirects too many times")


async def _read(response: httpx2.Response) -> bytes:
    if not response.is_success:
        raise CatalogueError(f"it answered HTTP {response.status_code}")
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > _MAX_DOWNLOAD_BYTES:
            raise CatalogueError(f"the answer is larger than {_MAX_DOWNLOAD_BYTES >> 20} MiB")
    return bytes(content)
