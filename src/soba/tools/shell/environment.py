"""The environment variables that a command starts with."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from soba.core.secrets import Secrets

# These pass even if they contain a secret: commands need them, and a weak password can be a word
# in a path.
_ESSENTIAL = ("PATH", "HOME", "XDG_CONFIG_HOME")
_INHERITED = (*_ESSENTIAL, "USER", "LOGNAME", "LANG", "LANGUAGE", "TZ")

# Nobody is there to press a key. Git's editor succeeds, so that a prepared message is accepted.
_NON_INTERACTIVE = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "EDITOR": "false",
    "VISUAL": "false",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
}

# The tools that ignore XDG_CACHE_HOME, at least on macOS or when an older cache exists.
_CACHE_VARIABLES = {
    "npm_config_cache": "npm",
    "CCACHE_DIR": "ccache",
    "GOCACHE": "go-build",
    "PIP_CACHE_DIR": "pip",
    "CLANG_MODULE_CACHE_PATH": "clang",
}
# These folders of the user's cache hold downloads, which cannot be fetched again with no network.
_DOWNLOAD_CACHES = (
    "Cypress",
    "deno",
    "huggingface",
    "ms-playwright",
    "node",
    "pypoetry",
    "torch",
)


def base_environment(
    extra_names: Sequence[str], key_variables: frozenset[str], secrets: Secrets
) -> tuple[dict[str, str], list[str]]:
    """Return a command's base environment, and the names withheld from it for holding a key."""
    variables, withheld = dict(_NON_INTERACTIVE), []
    for name in os.environ:
        if name in extra_names or name in _INHERITED or name.startswith("LC_"):
            value = os.environ[name]
            if name in key_variables or (name not in _ESSENTIAL and secrets.found_in(value)):
                withheld.append(name)
            else:
                variables[name] = value
    return variables, sorted(withheld)


def private_caches(temp: Path) -> dict[str, str]:
    """Create a cache folder inside `temp`, and return the variables that point tools to it.

    The user's own caches stay read-only: code written to one would run later, outside the sandbox.
    """
    cache = temp / "cache"
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    with suppress(OSError):  # most often because it was made for an earlier command
        cache.mkdir()
        for name in _DOWNLOAD_CACHES:
            if (user_cache / name).is_dir():
                (cache / name).symlink_to(user_cache / name)
        # pre-commit writes beside its index, which names the installed hooks by absolute path.
        (cache / "pre-commit").mkdir()
        shutil.copyfile(user_cache / "pre-commit/db.db", cache / "pre-commit/db.db")
    return {
        "XDG_CACHE_HOME": str(cache),
        **{variable: str(cache / name) for variable, name in _CACHE_VARIABLES.items()},
        # With an empty cache, these would look for their own updates, and so ask about a host.
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "npm_config_update_notifier": "false",
    }
