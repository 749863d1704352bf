"""The types of what callers send and get back, in Python and over HTTP alike."""

from collections.abc import Iterator
from types import GenericAlias
from typing import Annotated, Any

from msgspec import NODEFAULT, UNSET, Meta, Struct, defstruct, field

from wearout.data.schema import (
    ITEM_ATTRIBUTES,
    MOST_EMBEDDING_WIDTH,
    RANKER_INPUTS,
    REQUEST_COLUMNS,
    SCHEMA,
    USER_ATTRIBUTES,
    ExtraColumns,
    Kind,
    kinds_of,
)

MAX_CANDIDATES = 10_000
MAX_BODY_BYTES = 8 << 20
MAX_ID_LENGTH = 256
MAX_REJECTIONS = 1000
"""How many rejected events a receipt describes."""

_Text = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]
_JSON_TYPES: dict[Kind, Any] = {
    "id": Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH, examples=["a"])] | int,
    "label": _Text | int | float | None,
    "category": _Text | int | float | tuple[_Text | int, ...] | None,
    "group": _Text | int | float | tuple[_Text | int, ...] | None,
    "number": float | bool | _Text | None,
    "outcome": float | bool | _Text | None,
    "vector": Annotated[list[float], Meta(max_length=MOST_EMBEDDING_WIDTH)] | str | None,
    "time": _Text | int | float | None,
    "flag": bool | int | float | _Text | None,
}


class Explanation(Struct):
    model_score: float
    """Before the policy; so is `model_rank`."""
    model_rank: int
    reasons: list[str]
    """What moved it down: the rules that hold it, and `decay`."""
    factors: dict[str, Any]
    """How the user has met the item (times in minutes), and what the model adds."""


class RankedItem(Struct, omit_defaults=True, gc=False):
    item_id: str | int
    """As it was given."""
    score: float
    rank: int
    held_by: list[str]
    """The names of the rules that put it last; empty if it may be shown."""
    explain: Explanation | None = None


class DroppedItem(Struct, gc=False):
    """A candidate that a rule left out."""

    item_id: str | int
    held_by: list[str]


class Ranking(Struct, omit_defaults=True):
    """The candidates, best first. No items means that nothing should be sent."""

    items: list[RankedItem]
    degraded: bool
    """The store was down, so the user's past was not taken into account."""
    missing: list[str]
    """The model's inputs that were unknown for some candidate, or for the user's past."""
    dropped: list[DroppedItem]
    held: dict[str, int] = {}
    """How many candidates each rule held, including those past `k`. Rules that held none are left out."""
    warning: str | None = None
    """What to send, if the model or a rule needs an input that no candidate had."""
    arm: str | None = None
    """In an experiment, the user's arm. `model` and `model_id` then name the model that ranked."""
    model: str | None = None
    model_id: str | None = None

    def __iter__(self) -> Iterator[RankedItem]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, place: Any) -> Any:
        return self.items[place]


class Rejection(Struct):
    """An event that was not stored."""

    index: int
    """Its place in the batch, from 0."""
    field: str
    """The column at fault, under wearout's name for it, or `event` if the fault is the whole event's."""
    reason: str


class Receipt(Struct):
    """What became of a batch. Each of its rows is accepted, ignored or rejected.

    An event that lists several items counts once for each.
    """

    accepted: int
    """Copies of stored events count here too."""
    ignored: int = 0
    """Events that have expired, or that are no impression, click or outcome."""
    missing: list[str] = []
    """Columns that the model reads from past events, and that these lacked."""
    rejected_count: int = 0
    """Events that could not be read. Sending them again will not help."""
    rejected: list[Rejection] = []
    """The first 1,000 of those."""
    unknown_events: dict[str, int] = {}
    """The commonest `event` names that mean no impression, click or outcome, with their counts."""


def row_kinds(extra_columns: ExtraColumns) -> dict[str, dict[str, Kind]]:
    """The columns that each kind of row may have. The row called `rank` is a rank request's top level."""
    inputs = tuple((name, kind) for name, kind in extra_columns if kind != "outcome")
    shared = tuple((name, kind) for name, kind in inputs if name not in ("candidates", "k", "explain"))
    return {
        "rank": kinds_of(shared, *REQUEST_COLUMNS),
        "candidates": kinds_of(inputs, "item_id", *RANKER_INPUTS, "embedding"),
        "events": kinds_of(extra_columns, *(name for name in SCHEMA if name != "embedding")),
        "items": kinds_of(inputs, "item_id", *ITEM_ATTRIBUTES, "embedding"),
        "users": kinds_of(inputs, "user_id", *USER_ATTRIBUTES),
        "identities": {"anonymous_id": "id", "user_id": "id"},
    }


def body_types(extra_columns: ExtraColumns) -> dict[str, Any]:
    """A msgspec type for the body of each request, from which the API's description is made."""
    kinds = row_kinds(extra_columns)

    def row_type(title: str, rows: str, *more: tuple[Any, ...]) -> Any:
        columns = [
            (
                f"column_{place}",
                _JSON_TYPES[kind],
                field(name=name, default=NODEFAULT if kind == "id" else UNSET),
            )
            for place, (name, kind) in enumerate(kinds[rows].items())
        ]
        return defstruct(title, [*columns, *more], kw_only=True)

    def list_type(title: str, rows: str) -> Any:
        return GenericAlias(list, row_type(title, rows))

    titles = {"events": "Event", "items": "Item", "users": "User", "identities": "IdentityLink"}
    bodies = {
        rows: defstruct(f"{title}s", [(rows, list_type(title, rows))]) for rows, title in titles.items()
    }
    bodies["rank"] = row_type(
        "RankRequest",
        "rank",
        ("candidates", Annotated[list_type("Candidate", "candidates"), Meta(max_length=MAX_CANDIDATES)]),
        ("k", Annotated[int, Meta(ge=1)] | None, None),
        ("explain", bool | None, False),
    )
    return bodies
