"""The well-known toolchain variables that the user has set, and that commands do not get."""

import json
import os
import re
import shlex
from contextlib import suppress

import msgspec
from msgspec import Struct

from soba.config.credentials import key_variables, known_secrets
from soba.config.files import read_json_object
from soba.config.loader import Config
from soba.system.files import make_private_dir, replace_file

# CARGO_TARGET_DIR is left out: it names a folder that the sandbox could not write, so passing it
# would break every build.
TOOLCHAIN_VARIABLES = (
    *("VIRTUAL_ENV", "PYTHONPATH", "PYTHONHOME", "CONDA_PREFIX", "CONDA_DEFAULT_ENV"),
    *("PYENV_ROOT", "PYENV_VERSION", "UV_PROJECT_ENVIRONMENT", "UV_PYTHON"),
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX"),
    *("NODE_ENV", "NODE_PATH", "NODE_OPTIONS", "NVM_DIR", "VOLTA_HOME", "PNPM_HOME"),
    *("BUN_INSTALL", "DENO_DIR", "NPM_CONFIG_REGISTRY", "npm_config_registry"),
    *("JAVA_HOME", "CLASSPATH", "JAVA_OPTS", "MAVEN_HOME", "M2_HOME", "MAVEN_OPTS"),
    *("GRADLE_HOME", "GRADLE_USER_HOME", "GRADLE_OPTS", "ANDROID_HOME", "ANDROID_SDK_ROOT"),
    *("GEM_HOME", "GEM_PATH", "BUNDLE_PATH", "BUNDLE_GEMFILE", "RUBYLIB", "RUBYOPT"),
    *("RBENV_ROOT", "RBENV_VERSION", "RAILS_ENV"),
    *("GOPATH", "GOROOT", "GOBIN", "GOFLAGS", "GOMODCACHE", "GOPROXY", "GOPRIVATE", "GOTOOLCHAIN"),
    *("CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "RUSTFLAGS"),
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CPATH", "LIBRARY_PATH"),
    *("LD_LIBRARY_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "CUDA_HOME", "VCPKG_ROOT"),
    *("SDKROOT", "DEVELOPER_DIR", "DOTNET_ROOT", "PERL5LIB", "R_LIBS_USER", "MIX_ENV"),
    *("ASDF_DATA_DIR", "MISE_DATA_DIR"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
)

# A login in a URL, as a private registry has, or an option such as `-Ddb.password=...`.
_CREDENTIAL = r"(?i)://[^/\s]*@|(key|token|secret|passw(or)?d)\w*="


class WithheldVariables(Struct, frozen=True):
    """The names of the withheld toolchain variables, and how to pass them."""

    names: list[str]
    configure: str | None = None
    """The command that passes them all. None if there are none, or if no command would."""
    with_credentials: list[str] = []
    """Others that are withheld, and left out of the command as they seem to hold a credential."""


class _ShownNotices(Struct):
    version: int = 1
    withheld_variables: list[str] = []


def find_withheld_variables(config: Config) -> WithheldVariables:
    """List the toolchain variables that `commandEnv` could pass, and does not.

    One that holds a key that Soba knows is not listed, as `commandEnv` could not pass it.
    """
    passed = config.settings.command_env
    names = [name for name in TOOLCHAIN_VARIABLES if os.environ.get(name) and name not in passed]
    if not names:
        return WithheldVariables([])
    secrets, keys = known_secrets(config), key_variables(config)

    def holds_key(name: str) -> bool:
        return name in keys or secrets.found_in(os.environ.get(name, ""))

    names = [name for name in names if not holds_key(name)]
    sensitive = [name for name in names if re.search(_CREDENTIAL, os.environ[name])]
    names = [name for name in names if name not in sensitive]
    if not names or "commandEnv" in config.replaced_user_keys:
        return WithheldVariables(names, None, sensitive)
    # The file's own list, as the one in effect includes what is meant for this workspace alone.
    own = (read_json_object(config.home.config_file) or {}).get("commandEnv", [])
    value = json.dumps([*(name for name in own if not holds_key(name)), *names])
    command = shlex.join(["soba", "config", "set", "commandEnv", value])
    return WithheldVariables(names, command, sensitive)


def take_unannounced_variables(config: Config) -> WithheldVariables | None:
    """Return the withheld variables if one has never been announced, and record that all were."""
    withheld = find_withheld_variables(config)
    if not (names := {*withheld.names, *withheld.with_credentials}):
        return None
    path, shown = config.home.state / "notices.json", _ShownNotices()
    with suppress(OSError, ValueError):
        shown = msgspec.json.decode(path.read_bytes(), type=_ShownNotices)
    if shown.version != _ShownNotices().version or names <= {*shown.withheld_variables}:
        return None
    shown.withheld_variables = sorted({*shown.withheld_variables, *names})
    with suppress(OSError):
        make_private_dir(path.parent)
        replace_file(path, msgspec.json.encode(shown).decode())
    return withheld
