"""Rankers by name. Each is imported only when asked for, so that trees never load PyTorch."""

import sys
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from wearout.errors import InputError

if TYPE_CHECKING:
    from wearout.rankers.base import Ranker

RANKERS = {
    "logged": "wearout.rankers.rules.simple:Logged",
    "upstream": "wearout.rankers.rules.simple:BaseScore",
    "popular": "wearout.rankers.rules.simple:Popular",
    "ctr": "wearout.rankers.rules.simple:Ctr",
    "cap": "wearout.rankers.rules.cap:Cap",
    "discount": "wearout.rankers.rules.discount:Discount",
    "ctr-context": "wearout.rankers.trees.far:CtrContext",
    "far": "wearout.rankers.trees.far:Far",
    "far-plus": "wearout.rankers.trees.far_plus:FarPlus",
    "fusion": "wearout.rankers.trees.fusion:Fusion",
    "frec": "wearout.rankers.neural.ranker:Frec",
    "din": "wearout.rankers.neural.baselines:Din",
    "dien": "wearout.rankers.neural.baselines:Dien",
    "gru4rec": "wearout.rankers.neural.baselines:Gru4Rec",
    "sasrec": "wearout.rankers.neural.baselines:SasRec",
    "adamct": "wearout.rankers.neural.baselines:AdaMct",
    "caser": "wearout.rankers.neural.baselines:Caser",
    "sli-rec": "wearout.rankers.neural.baselines:SliRec",
    "clsr": "wearout.rankers.neural.baselines:Clsr",
    "sum": "wearout.rankers.neural.baselines:Sum",
    "comirec-dr": "wearout.rankers.neural.baselines:ComiRecDr",
    "comirec-sa": "wearout.rankers.neural.baselines:ComiRecSa",
    "mgnm": "wearout.rankers.neural.baselines:Mgnm",
    "dfn": "wearout.rankers.neural.baselines:Dfn",
}
AUTO = "auto"
TIME_BUDGET = 180.0
"""The seconds that `auto` may spend on choosing, unless told otherwise."""

PLUGINS = "wearout.rankers"
"""The entry-point group in which other packages name their rankers."""


def ranker_type(name: str) -> "type[Ranker]":
    """One of ours, or one that an installed package names among its entry points."""
    places = _plugins().get(name, [])
    if name in RANKERS:
        if not places:
            return resolve_name(RANKERS[name])
        places = [RANKERS[name], *places]
    if not places:
        known = [*RANKERS, *_plugins(), AUTO]
        guess = "".join(f" Did you mean '{close}'?" for close in get_close_matches(name.lower(), known, 1))
        raise InputError(
            f"There is no model named '{name}'.{guess} The models are: {', '.join(known)}. "
            "One from another package needs that package installed."
        )
    if len(places) > 1:
        raise InputError(
            f"The name '{name}' is given to {' and '.join(places)}. Rename the entry point in "
            f"'{PLUGINS}' and install its package again, or uninstall that package."
        )
    return _plugged_in(name, places[0])


def code_digest(kind: type) -> str:
    """A hash of the other package that defines `kind`, so that no checkpoint outlives an edit of it.

    It is empty for wearout's own classes, which its version stands for.
    """
    names, place = kind.__module__.split("."), getattr(sys.modules[kind.__module__], "__file__", None)
    if names[0] == "wearout" or place is None:
        return ""
    from xxhash import xxh3_128_hexdigest

    own = Path(place).absolute()
    depth = len(names) - (own.stem != "__init__")
    files = own.parents[depth - 1].rglob("*.py") if depth else [own]
    return xxh3_128_hexdigest(b"\0".join(file.read_bytes() for file in sorted(files) if file.is_file()))


@cache
def _plugins() -> dict[str, list[str]]:
    from importlib.metadata import entry_points

    places: dict[str, list[str]] = {}
    for entry in entry_points(group=PLUGINS):
        places.setdefault(entry.name, []).append(entry.value)
    return places


def _plugged_in(name: str, place: str) -> "type[Ranker]":
    """The class, under its entry point's name: a saved model finds it again by that."""
    from wearout.rankers.base import Ranker

    entry = f"The entry point '{name} = {place}' in '{PLUGINS}'"
    try:
        kind = resolve_name(place)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{entry} cannot be imported: {error}.") from error
    if not (isinstance(kind, type) and issubclass(kind, Ranker)):
        raise InputError(
            f"{entry} must name a subclass of wearout.extend.Ranker. For a network, that is a NeuralRanker "
            "whose `network` names it."
        )
    if (own := vars(kind).get("name", name)) != name:
        raise InputError(f"{entry} names a class that is called '{own}'. Give each name a class of its own.")
    kind.name = name
    return kind
