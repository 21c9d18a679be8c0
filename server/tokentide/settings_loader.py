"""Reads `Settings` from a YAML file, `TOKENTIDE_*` variables and flags, the later winning."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml

from tokentide.errors import SetupError
from tokentide.settings import Defaults, Limits, Settings

ENV_PREFIX = "TOKENTIDE_"
CONFIG_VARIABLE = "TOKENTIDE_CONFIG"
_SECTIONS = {"defaults": Defaults, "limits": Limits}
_TEXT_SETTINGS = {"model", "tokenizer", "host", "api_key"}


def load_settings(
    config: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """`config` defaults to the file that `TOKENTIDE_CONFIG` names. Raises `SetupError`."""
    if config is None and environ.get(CONFIG_VARIABLE):
        config = Path(environ[CONFIG_VARIABLE])
    values = _read_file(config) if config else {}
    return to_settings(values | _read_variables(environ) | dict(overrides or {}))


def to_settings(values: Mapping[str, Any]) -> Settings:
    _check_names(values, Settings.__struct_fields__)
    for name, section in _SECTIONS.items():
        if isinstance(values.get(name), Mapping):
            _check_names(values[name], section.__struct_fields__, prefix=f"{name}.")
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        name = path.rstrip("`")
        value: Any = values
        for key in re.sub(r"\[.*", "", name).split("."):
            value = value[key]
        shown = "" if name == "api_key" else f" (it is {value!r})"
        raise SetupError(f"setting {name}: {problem.replace('`', '')}{shown}") from None


def _check_names(values: Iterable[Any], known: tuple[str, ...], prefix: str = "") -> None:
    for name in values:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"; did you mean {prefix}{close[0]}?" if close else ""
            raise SetupError(f"unknown setting {prefix}{name}{hint}")


def _read_file(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise SetupError(f"{path} must hold lines of `setting: value`")
    # A key may be spelt like its flag, and one left empty keeps its default.
    return {str(key).replace("-", "_"): value for key, value in values.items() if value is not None}


def _read_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for variable, text in environ.items():
        name = variable.removeprefix(ENV_PREFIX).lower()
        if variable.startswith(ENV_PREFIX) and variable != CONFIG_VARIABLE and text:
            values[name] = text if name in _TEXT_SETTINGS else _parse_variable(variable, text)
    return values


def _parse_variable(variable: str, text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise SetupError(f"{variable} is not a valid value: {text!r}") from None
