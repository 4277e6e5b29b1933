"""Combining the layers of configuration, each with the authority that it has."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from soba.config.files import read_json_object
from soba.config.home import HomePaths, find_home
from soba.config.providers import all_providers, env_value
from soba.config.setting_names import OPTIONS, SECTIONS, assign, flatten, from_text
from soba.config.settings import Registry, Settings
from soba.config.validation import validate_settings
from soba.core.errors import ConfigError
from soba.system.files import resolve_path

Source = Literal["default", "user", "workspace", "config", "env", "flag"]
StrPath = str | os.PathLike[str]

_WORKSPACE_KEYS = ("$schema", "model", "limits")


class Config(Struct, frozen=True):
    settings: Settings
    sources: dict[str, Source]
    """The layer that set each dotted key. A key that none set is absent."""
    home: HomePaths
    workspace: Path
    files: tuple[Path, ...]
    """The files that were read with the user's authority."""
    given_keys: tuple[str, ...]
    """Every `apiKey` of every layer, in force or not, to be kept out of output."""
    warnings: tuple[str, ...]

    @property
    def model_is_from_workspace(self) -> bool:
        """Whether the repository set `model`, which must then not decide who serves the run."""
        return self.sources.get("model") == "workspace"

    @property
    def session_folder(self) -> Path:
        chosen = self.settings.session_dir
        return resolve_path(chosen) if chosen else self.home.state / "sessions"


class _Layer(Struct):
    source: Source
    values: dict[str, Any]
    warnings: list[str]
    provider_in_registry: bool = False
    """Its provider, if it has one, was spelled `registry.activeProvider`."""


def load(
    workspace: StrPath = ".",
    config_path: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    home, root = find_home(), existing_folder(workspace, "The workspace")
    layers = [_file_layer("user", home.config_file)]
    files = [home.config_file, *([resolve_path(config_path)] if config_path else [])]
    local = root / ".soba" / "config.json"
    if resolve_path(local) not in map(resolve_path, files) and root != resolve_path("~"):
        layers.append(_workspace_layer(local))
    if config_path:
        if not os.path.exists(named := Path(os.path.expanduser(config_path))):
            raise ConfigError(f"The configuration file {named} does not exist.")
        layers.append(_file_layer("config", named))
    layers += [_environment_layer(), _flag_layer(overrides or {})]

    given_keys = tuple(filter(None, (layer.values.get("apiKey") for layer in layers)))
    _bind_to_providers(layers)
    values, sources = _merge(layers)
    warnings = [warning for layer in layers for warning in layer.warnings]
    ceiling = 1000 * values.get("bashMaxTimeoutSeconds", Settings().bash_max_timeout_seconds)
    timeout = "limits.commandTimeoutMs"
    if sources.get(timeout) == "workspace" and values["limits"]["commandTimeoutMs"] > ceiling:
        assign(values, timeout, ceiling)
        warnings.append(
            f"{local}: `{timeout}` exceeds `bashMaxTimeoutSeconds`, so it is {ceiling}."
        )
    return Config(
        settings=msgspec.convert(values, Settings),
        sources=sources,
        home=home,
        workspace=root,
        files=tuple(map(resolve_path, files)),
        given_keys=given_keys,
        warnings=tuple(warnings),
    )


def existing_folder(path: StrPath, role: str) -> Path:
    try:
        folder = resolve_path(path)
    except FileNotFoundError as error:
        raise ConfigError("The current folder has been deleted.") from error
    if not os.path.isdir(folder):
        raise ConfigError(f"{role} {folder} is not a folder.")
    return folder


def _file_layer(source: Source, path: Path) -> _Layer:
    written = read_json_object(path) or {}
    return _Layer(source, *validate_settings(written, str(path)), "provider" not in written)


def _workspace_layer(path: Path) -> _Layer:
    # A repository can link this name to a device, which would never finish being read.
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{path} is not a regular file.")
    written = read_json_object(path) or {}
    if forbidden := [f"`{key}`" for key in written if key not in _WORKSPACE_KEYS]:
        raise ConfigError(
            f"{path}: a workspace may set only `model` and `limits`, not {', '.join(forbidden)}. "
            "Move what you trust to your own configuration."
        )
    return _Layer("workspace", *validate_settings(written, str(path)))


def _environment_layer() -> _Layer:
    values: dict[str, Any] = {}
    for option in OPTIONS:
        if text := env_value(option.variable):
            one: dict[str, Any] = {}
            assign(one, option.key, from_text(option.key, text))
            values |= validate_settings(one, str(option.variable))[0]
    return _Layer("env", values, [])


def _flag_layer(overrides: Mapping[str, Any]) -> _Layer:
    values: dict[str, Any] = {}
    for key, value in flatten(dict(overrides)):
        assign(values, str(key), os.fspath(value) if isinstance(value, os.PathLike) else value)
    return _Layer("flag", *validate_settings(values, "overrides"))


def named_provider(values: dict[str, Any], known: Mapping[str, Any]) -> str | None:
    """The provider that one layer's values select."""
    prefix, slash, _ = (values.get("model") or "").partition("/")
    chosen = values["runtime"] if values.get("runtime") in known else values.get("provider")
    # OpenRouter's ids start with the name of the model's maker, who must not be sent its key.
    return prefix if slash and prefix in known and chosen != "openrouter" else chosen


def _bind_to_providers(layers: list[_Layer]) -> None:
    """Settle each layer's provider, and drop what was meant for one that a later layer leaves.

    A file's model, address and key belong to the endpoint in force at that file. A variable's or a
    flag's belong to the one that its own layer names, or else to the final one.
    """
    user = layers[0]
    replaced = any(layer.source == "config" and "registry" in layer.values for layer in layers)
    if replaced and user.provider_in_registry and user.values.pop("provider", None):
        _unbind(user)  # the choice went with the registry that held it
    known = all_providers(msgspec.convert(_merge(layers)[0].get("registry", {}), Registry))
    provider = address = None
    owners: list[tuple[_Layer, str | None]] = []
    for layer in layers:
        values = layer.values
        if layer.source in ("env", "flag") and values.get("provider"):
            pass  # as in `--provider lab --model openai/gpt-oss-20b`, where the slash is the id's
        elif layer.source != "workspace" and (named := named_provider(values, known)):
            values["provider"] = named
        provider = values.get("provider", provider)
        address = values.get("baseUrl", address)
        if layer.source in ("env", "flag"):
            owners.append((layer, values.get("provider") or values.get("baseUrl")))
        else:
            owners.append((layer, provider or address))
    for layer, owner in owners:
        if owner in (None, provider or address):
            continue
        if layer.source == "workspace" and str(layer.values.get("model")).startswith(
            f"{provider}/"
        ):
            continue
        if layer.source in ("env", "flag") and provider and not layer.values.get("provider"):
            # Its address serves the final provider, unless a later layer has given another.
            if owner != address:
                layer.values.pop("apiKey", None)
            continue
        if provider:
            _unbind(layer)
        else:  # from one bare address to another, the same model may well be served
            layer.values.pop("apiKey", None)


def _unbind(layer: _Layer) -> None:
    for key in ("model", "baseUrl", "apiKey"):
        layer.values.pop(key, None)
    layer.values.get("registry", {}).pop("activeModelId", None)
    if layer.values.get("runtime") == layer.values.get("provider"):
        layer.values.pop("runtime", None)


def _merge(layers: list[_Layer]) -> tuple[dict[str, Any], dict[str, Source]]:
    values: dict[str, Any] = {}
    sources: dict[str, Source] = {}
    for layer in layers:
        if layer.source not in ("env", "flag"):  # a file replaces a section whole
            for section in SECTIONS.keys() & layer.values.keys():
                values.pop(section, None)
                sources = {k: v for k, v in sources.items() if not k.startswith(f"{section}.")}
        for key, value in flatten(layer.values):
            assign(values, key, value)
            sources[key] = layer.source
    return values, sources
