"""Reading the file of `wearout serve --config`: its keys become the defaults of the command's options."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from wearout.errors import InputError
from wearout.policies.policy import Policy

if TYPE_CHECKING:
    from wearout.serving.arms.arm import ServedArm

_ARM_TABLES = "wearout.arm_tables"
_PATH_METAVARS = ("MODEL", "FILE", "DIR", "LOG", "PATH_OR_URL")
_NO_RELATIVE_PATH = re.compile(r"upstream$|[~/\\]|.*://|\s*$")
"""The model `upstream`, absolute paths and URLs, which stay as they are."""
_STORE_ADDRESS = re.compile("[:@]")
"""`:memory:`, or a mistyped address, which must be refused and not become a file's name."""


def apply_config(ctx: typer.Context, path: Path | None) -> Path | None:
    """The callback of `--config`, which runs before the other options are read."""
    if path is None:
        return None
    try:
        document = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    ctx.meta[_ARM_TABLES] = document.pop("arm", None)
    parameters, defaults = _parameters_by_key(ctx), {}
    for key, value in document.items():
        parameter = parameters.get(key.replace("-", "_"))
        if parameter is None:
            close = get_close_matches(key, [*parameters, "arm"], 1)
            advice = f"Did you mean '{close[0]}'?" if close else "'wearout serve --help' lists them."
            raise InputError(f"{path}: '{key}' is not an option of serve. {advice}")
        if parameter.name in defaults:
            raise InputError(f"{path}: '{key}' is given twice, under two spellings.")
        try:
            defaults[parameter.name] = _as_typed(value, parameter, path.parent)
            parameter.process_value(ctx, defaults[parameter.name])
        except typer.BadParameter as error:
            raise InputError(f"{path}, {key}: {error.message}") from None
    ctx.default_map = defaults
    return path


def configured_arms(
    ctx: typer.Context, path: Path | None, model: str | None, shorthand: Policy, policy_path: Path | None
) -> list["ServedArm"]:
    """The file's `[[arm]]` tables. An arm without a `model` or `policy` has the command's own."""
    from wearout.policies.policy_file import PolicyFile
    from wearout.serving.arms.arm import arm_error, checked_arms

    tables = ctx.meta.get(_ARM_TABLES)
    if path is None or tables is None:
        return []
    if not isinstance(tables, list):
        raise InputError(f"{path}: start each arm with [[arm]], in double brackets.")
    arms = []
    for arm, table in zip(checked_arms(tables), tables, strict=True):
        paths = {"model": model, "policy": policy_path}
        for field in paths.keys() & table.keys():
            if not isinstance(table[field], str) or not table[field].strip():
                raise arm_error(arm.name, field, f"Give a path in quotes, not {table[field]!r}.")
            paths[field] = _beside(path.parent, table[field])
        if paths["model"] is None:
            raise arm_error(arm.name, "model", 'It is missing. Give a saved model\'s folder, or "upstream".')
        policy = shorthand if paths["policy"] is None else PolicyFile(Path(paths["policy"]), shorthand)
        arms.append(replace(arm, model=paths["model"], policy=policy))
    for field, shared in (("model", model), ("policy", policy_path)):
        if shared is not None and all(field in table for table in tables):
            raise InputError(f"Every arm has its own {field}, so '{shared}' would not be used. Leave it out.")
    return arms


def _parameters_by_key(ctx: typer.Context) -> dict[str, Any]:
    """Each parameter under its flag, such as `group`, and under its Python keyword, such as `groups`."""
    parameters = [each for each in ctx.command.params if each.name and each.name != "config"]
    by_keyword = {
        str(each.name).removeprefix("reading_"): each for each in parameters if "reading_" in str(each.name)
    }
    return by_keyword | {each.opts[0].removeprefix("--").replace("-", "_"): each for each in parameters}


def _as_typed(value: Any, parameter: Any, folder: Path) -> Any:
    """A TOML value as it would be typed on the command line. A table gives KEY=VALUE pairs."""
    if getattr(parameter, "is_flag", False):
        if not isinstance(value, bool):
            raise typer.BadParameter("Give true or false.")
        return value
    if isinstance(value, Mapping) and "=" in (parameter.metavar or ""):
        value = [f"{key}={_text(each)}" for key, each in value.items()]
    texts = list(map(_text, value if parameter.multiple and isinstance(value, list) else [value]))
    is_address = parameter.name == "store" and _STORE_ADDRESS.search(texts[0])
    if parameter.metavar in _PATH_METAVARS and not is_address:
        texts = [_beside(folder, text) for text in texts]
    return texts if parameter.multiple else texts[0]


def _text(value: Any) -> str:
    if isinstance(value, bool | list | Mapping):
        raise typer.BadParameter("Give one text or number.")
    return str(value)


def _beside(folder: Path, path: str) -> str:
    """A relative path counts from the folder of the configuration file."""
    return path if _NO_RELATIVE_PATH.match(path) else str(folder / path)
