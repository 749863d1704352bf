"""What callers send and get back, in Python and over HTTP alike."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, defstruct, field

from wearout.data.schema import ITEM_ATTRIBUTES, USER_ATTRIBUTES, Kind, kinds_of
from wearout.errors import InputError
from wearout.serving.columns import MAX_ID_LENGTH, PLAIN, Dialect, checked
from wearout.serving.state.layout import Further

MAX_CANDIDATES = 10_000
MAX_BODY_BYTES = 8 << 20

Columns = dict[str, Any]

_Text = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]
_TYPES: dict[Kind, Any] = {
    "id": Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH, examples=["a"])] | int,
    "label": _Text | int | float | None,
    "group": _Text | int | float | tuple[_Text | int, ...] | None,
    "number": float | bool | _Text | None,
    "time": Annotated[_Text, Meta(examples=["2025-01-31T12:00:00Z"])] | int | float | None,
    "flag": bool | int | float | _Text | None,
}
_ATTRIBUTES = ("position", "category", "base_score", "published", "gender", "age")
_SHOWN = {"user_id": "u1", "item_id": "a", "timestamp": "2025-01-31T12:00:00Z", "position": 1, "clicked": 0}
EXAMPLES = {
    "rank": {"user_id": "u1", "candidates": [{"item_id": "a", "category": "news", "base_score": 0.3}]},
    "events": {"events": [_SHOWN]},
    "items": {"items": [{"item_id": "a", "category": "news"}]},
    "users": {"users": [{"user_id": "u1", "gender": "f", "age": 30}]},
}


class Explanation(Struct):
    model_score: float
    """Before the policy; so is `model_rank`."""
    model_rank: int
    reasons: list[str]
    """The policies that moved it down: cap, cooldown or decay."""
    factors: dict[str, Any]
    """How the user has met the item (times in minutes), and what the model adds."""


class RankedItem(Struct, omit_defaults=True, gc=False):
    item_id: str | int
    """As it was given."""
    score: float
    rank: int
    explain: Explanation | None = None


class Ranking(Struct, omit_defaults=True):
    """The candidates, best first."""

    items: list[RankedItem]
    degraded: bool
    """The store was down, so the user's past was not taken into account."""
    missing: list[str]
    """The model's inputs that were unknown for some candidate, or for the user's past."""
    warning: str | None = None
    """What to send, if the model was trained with an input that no candidate had."""

    def __iter__(self) -> Iterator[RankedItem]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, place: Any) -> Any:
        return self.items[place]


class Receipt(Struct):
    """The whole batch is stored."""

    accepted: int
    """Copies of stored events count here too."""
    ignored: int = 0
    """Events that have expired, or that are neither showings nor clicks."""
    missing: list[str] = []
    """Columns that the model reads from past events, and that these lacked."""


class Shape:
    """A JSON object with some of the log's columns, under our names or the caller's. They come first."""

    def __init__(
        self,
        name: str,
        dialect: Dialect,
        kinds: dict[str, Kind],
        *more: tuple[Any, ...],
        closed: bool = False,
    ):
        self.kinds, taken = kinds, {"", *kinds, *(other[0] for other in more)}
        aliases = {theirs: ours for ours, theirs in dialect.names if ours in kinds and theirs not in taken}
        ours = {column: column for column in kinds} | aliases
        self._columns = list(ours.values())
        self._required = [column for column in kinds if kinds[column] == "id"]
        fields = []
        for place, (key, column) in enumerate(ours.items()):
            required = column in self._required and column not in aliases.values()
            default = msgspec.NODEFAULT if required else UNSET
            fields.append((f"column_{place}", _TYPES[kinds[column]], field(name=key, default=default)))
        self.struct: Any = defstruct(
            name, [*fields, *more], kw_only=True, forbid_unknown_fields=closed, gc=False
        )

    def columns(self, rows: Sequence[Any]) -> dict[str, tuple[Any, ...]]:
        """The ids, and the columns that some row has, if only as null. A row that lacks one has `UNSET`."""
        found: dict[str, tuple[Any, ...]] = {}
        for name, raw in zip(
            self._columns, zip(*map(msgspec.structs.astuple, rows), strict=True), strict=False
        ):
            if name in found:
                found[name] = tuple(b if a is UNSET else a for a, b in zip(found[name], raw, strict=True))
            elif name in self._required or raw[0] is not UNSET or raw.count(UNSET) < len(raw):
                found[name] = raw
        return found


class Schema:
    """The requests of a store with certain further columns. Rows may have other fields, as a log's may."""

    def __init__(self, further: Further, dialect: Dialect = PLAIN):
        self.dialect = dialect
        features = tuple((name, role) for name, role in further if name not in ("candidates", "k", "explain"))
        self.candidate = Shape("Candidate", dialect, kinds_of(further, "item_id", *_ATTRIBUTES))
        self.request = Shape(
            "RankRequest",
            dialect,
            kinds_of(features, "user_id", "timestamp", "gender", "age"),
            ("candidates", Annotated[_list_of(self.candidate), Meta(max_length=MAX_CANDIDATES)]),
            ("k", Annotated[int, Meta(ge=1)] | None, None),
            ("explain", bool | None, False),
            *((name, _TYPES["label"], None) for name in ("impression_id", "arm")),  # No model reads these.
            closed=True,
        )
        outcomes = ("clicked", "event", "shown", "click_time", "impression_id", "dwell", "arm")
        self.rows = {
            "events": Shape(
                "Event",
                dialect,
                kinds_of(further, "user_id", "item_id", "timestamp", *outcomes, *_ATTRIBUTES),
            ),
            "items": Shape("Item", dialect, kinds_of(further, "item_id", *ITEM_ATTRIBUTES)),
            "users": Shape("User", dialect, kinds_of(further, "user_id", *USER_ATTRIBUTES)),
        }
        self.bodies: dict[str, Any] = {
            name: defstruct(
                name.capitalize(), [("rows", _list_of(shape), field(name=name))], forbid_unknown_fields=True
            )
            for name, shape in self.rows.items()
        }
        self.bodies["rank"] = self.request.struct
        types = self.bodies | {name: self.bodies[name] | _list_of(shape) for name, shape in self.rows.items()}
        self._decoders = {name: msgspec.json.Decoder(body, strict=False) for name, body in types.items()}

    def checked_rows(self, name: str, body: bytes | dict[str, Any]) -> tuple[Columns, Columns]:
        """The columns of a body with rows, or of a bare list of them: as they were sent, and checked."""
        parsed, shape = self.parse(name, body), self.rows[name]
        raw = shape.columns(parsed if isinstance(parsed, list) else parsed.rows)
        return raw, {
            column: checked(values, shape.kinds[column], f"{name}[{{}}].{column}", self.dialect)
            for column, values in raw.items()
        }

    def parse(self, name: str, body: bytes | dict[str, Any]) -> Any:
        """One of `bodies`, from JSON or from Python values."""
        try:
            if isinstance(body, dict):
                return msgspec.convert(
                    msgspec.to_builtins(body, enc_hook=_plain), self.bodies[name], strict=False
                )
            return self._decoders[name].decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError) as error:
            message = str(error)[:400].replace("`$.", "`").replace("`$[", f"`{name}[") + "."
            raise InputError(
                message if isinstance(body, dict) else f"{message} The form is {json.dumps(EXAMPLES[name])}"
            ) from None


schema_for = lru_cache(8)(Schema)


def _list_of(shape: Shape) -> Any:
    return list[shape.struct]  # type: ignore[name-defined]


def _plain(value: Any) -> Any:
    """NumPy's and pandas' scalars, as Python's."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if type(value).__name__ == "datetime64":
        return value.astype("datetime64[us]").item()
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"Cannot read a {type(value).__name__}: give text, a number or a datetime")
