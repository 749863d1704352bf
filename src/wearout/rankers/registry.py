"""Finding a ranker's class by name. Each is imported on demand, so that start-up stays fast."""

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
    "cap": "wearout.rankers.rules.cap:CapRanker",
    "discount": "wearout.rankers.rules.discount:Discount",
    "ctr-context": "wearout.rankers.trees.far:CtrContext",
    "far": "wearout.rankers.trees.far:Far",
    "far-plus": "wearout.rankers.trees.far_plus:FarPlus",
    "fusion": "wearout.rankers.trees.fusion:FusionRanker",
    "frec": "wearout.rankers.neural.ranker:Frec",
    "frec-plus": "wearout.rankers.neural.ranker:FrecPlus",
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

PLUGINS = "wearout.rankers"
"""The entry-point group in which other packages name their rankers."""


def ranker_type(name: str) -> "type[Ranker]":
    """The class of a built-in ranker, or of one that an installed package names in its entry points."""
    targets = plugins().get(name, [])
    if name in RANKERS:
        if not targets:
            return resolve_name(RANKERS[name])
        targets = [RANKERS[name], *targets]
    if not targets:
        known = [*RANKERS, *plugins(), AUTO]
        guess = "".join(f" Did you mean '{close}'?" for close in get_close_matches(name.lower(), known, 1))
        raise InputError(
            f"There is no model named '{name}'.{guess} The models are: {', '.join(known)}. "
            "One from another package needs that package installed."
        )
    if len(targets) > 1:
        raise InputError(
            f"The name '{name}' is given to {' and '.join(targets)}. Rename the entry point in "
            f"'{PLUGINS}' and install its package again, or uninstall that package."
        )
    return _load_plugin(name, targets[0])


def is_registered(name: str) -> bool:
    """Whether a name is `auto`, or that of a built-in or installed ranker."""
    return name == AUTO or name in RANKERS or name in plugins()


def code_digest(kind: type) -> str:
    """A hash of the source of the plug-in package that defines `kind`, so that an edit voids checkpoints.

    It is empty for wearout's own classes, because checkpoints already depend on wearout's version.
    """
    names, file = kind.__module__.split("."), getattr(sys.modules[kind.__module__], "__file__", None)
    if names[0] == "wearout" or file is None:
        return ""
    from xxhash import xxh3_128_hexdigest

    own = Path(file).absolute()
    depth = len(names) - (own.stem != "__init__")
    files = own.parents[depth - 1].rglob("*.py") if depth else [own]
    return xxh3_128_hexdigest(b"\0".join(file.read_bytes() for file in sorted(files) if file.is_file()))


@cache
def plugins() -> dict[str, list[str]]:
    """The rankers of other installed packages: each name, and the classes that claim it."""
    from importlib.metadata import entry_points

    targets: dict[str, list[str]] = {}
    for entry in entry_points(group=PLUGINS):
        targets.setdefault(entry.name, []).append(entry.value)
    return targets


def _load_plugin(name: str, target: str) -> "type[Ranker]":
    """Import a plug-in's class, and name it after its entry point, by which a saved model finds it again."""
    from wearout.rankers.base import Ranker

    entry = f"The entry point '{name} = {target}' in '{PLUGINS}'"
    try:
        kind = resolve_name(target)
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
