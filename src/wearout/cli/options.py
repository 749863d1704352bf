"""Groups of options that several commands share."""

import inspect
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from wearout.errors import InputError
from wearout.runtime.options import option

LogPaths = Annotated[list[str], typer.Argument(metavar="LOG", help="Files, folders or globs.")]
OutFolder = Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder to write.")]
OutFile = Annotated[Path, typer.Option("--out", metavar="FILE", help="The .parquet or .csv file to write.")]
PolicyPath = Annotated[
    Path | None,
    typer.Option("--policy", metavar="FILE", help="Rules, as in a policy.toml.", rich_help_panel="Policy"),
]
BaselineName = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL",
        help="What stands for production: a ranker's name or a saved model. "
        "By default upstream, else the logged order, else ctr.",
    ),
]
Seed = Annotated[
    int, typer.Option("--seed", min=0, max=2**31 - 1, metavar="N", help="Fixes every random draw.")
]
RetentionDays = Annotated[
    float,
    typer.Option("--retention-days", min=0, max=36_500, metavar="N", help="How long an event is remembered."),
]


@dataclass(frozen=True)
class SettingOptions:
    changes: Mapping[str, str] = option({}, "--set", "KEY=VALUE", "Change a setting. Repeatable.")
    config: Path | None = option(None, "--config", "FILE", "Settings as TOML; --set wins.")

    def values(self) -> dict[str, Any]:
        """The settings, not yet checked. A TOML table `[far]` gives keys such as `far.trees`."""
        if self.config is None:
            return dict(self.changes)
        try:
            document = tomllib.loads(self.config.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the settings in {self.config}: {error}") from None
        flat: dict[str, Any] = {}
        for key, value in document.items():
            flat |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        return flat | dict(self.changes)


@dataclass(frozen=True)
class ModelOptions(SettingOptions):
    time_budget: float | None = option(
        None,
        "--time-budget",
        "SECONDS",
        "Stop 'auto' choosing after this long. The model may then differ from run to run.",
    )

    def values(self) -> dict[str, Any]:
        return super().values() | ({} if self.time_budget is None else {"time_budget": self.time_budget})


def pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    """Parse repeated KEY=VALUE options."""
    parsed: dict[str, str] = {}
    for text in texts or []:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{flag} takes KEY=VALUE, not '{text}'.")
        if parsed.setdefault(key.strip(), value) != value:
            raise InputError(f"{flag} gives {key.strip()} two values. Give it once.")
    return parsed


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each keyword-only parameter whose type is a dataclass, such as `ReadOptions`, into options.

    Each field's metadata gives its `flag`, `metavar` and `help`. The command receives the dataclass.
    """
    signature = inspect.signature(command)
    groups: dict[str, Any] = {
        name: p.annotation for name, p in signature.parameters.items() if is_dataclass(p.annotation)
    }
    parameters = [p for name, p in signature.parameters.items() if name not in groups]
    parameters += [_parameter(name, field) for name, group in groups.items() for field in _options(group)]

    @wraps(command)
    def spread(**given: Any) -> None:
        for name, group in groups.items():
            values = {
                field.name: _value(field, given.pop(f"{name}_{field.name}")) for field in _options(group)
            }
            given[name] = group(**values)
        command(**given)

    spread.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread


def as_arguments(group: Any) -> list[str]:
    """The options that give a group such as `ReadOptions` its values. Those at their defaults are omitted."""
    words = []
    for field in _options(group):
        flag, value = field.metadata["flag"], getattr(group, field.name)
        if value == _default(field):
            continue
        if isinstance(value, bool):
            words.append(flag)
            continue
        if isinstance(value, Mapping):
            value = tuple(f"{key}={own}" for key, own in value.items())
        for each in value if isinstance(value, tuple) else (value,):
            words += [flag, str(each)]
    return words


def _options(group: Any) -> list[Field[Any]]:
    """The fields that `option` declares. Any others keep their defaults."""
    return [field for field in fields(group) if field.metadata]


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _parameter(group: str, field: Field[Any]) -> inspect.Parameter:
    default, described = _default(field), field.metadata
    repeatable = isinstance(default, Mapping | tuple)
    kind: Any = list[str] | None if repeatable else str | None if field.type is Any else field.type
    declaration = typer.Option(
        described["flag"],
        metavar=described["metavar"],
        help=described["help"],
        rich_help_panel=group.replace("_", " ").capitalize(),
    )
    return inspect.Parameter(
        f"{group}_{field.name}",
        inspect.Parameter.KEYWORD_ONLY,
        default=None if repeatable else default,
        annotation=Annotated[kind, declaration],
    )


def _value(field: Field[Any], given: Any) -> Any:
    default = _default(field)
    if isinstance(default, Mapping):
        return pairs(given, field.metadata["flag"])
    if not isinstance(default, tuple):
        return given
    (kind,) = get_args(field.type)[:1] or (str,)
    if kind is str or not given:
        return tuple(given or default)
    try:
        return tuple(kind(part) for text in given for part in re.split("[,/:]", text))
    except ValueError:
        flag, example = field.metadata["flag"], field.metadata["metavar"]
        raise InputError(f"{flag} takes numbers, as in {example}; not '{' '.join(given)}'.") from None
