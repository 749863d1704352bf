"""How rankers are tested. The command's options and `compare`'s keywords both derive from these fields."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from wearout.data.samplers import Sampler
from wearout.errors import InputError
from wearout.runtime.options import option

_MOST_SEEDS = 1000
_MOST_NEGATIVES = 10_000


@dataclass(frozen=True)
class Protocol:
    """`split` and `core` are None unless given, so that a paper's protocol can fill them in."""

    split: str | None = option(
        None, "--split", "NAME", "time (the default), last-week, leave-one-out or per-user."
    )
    fractions: Sequence[float] = option(
        (), "--fractions", "A,B,C", "The shares for training, validation and test (time: 0.7,0.1,0.2)."
    )
    cutoffs: Sequence[int] = option((2, 4, 10), "--cutoffs", "K,K", "The k of NDCG@k and HR@k (2,4,10).")
    seeds: int = option(1, "--seeds", "N", "Train each model this many times, and average.")
    core: int | None = option(
        None, "--core", "K", "Click-only logs: keep the users and items with at least K clicks."
    )
    negatives: int = option(9, "--negatives", "N", "Click-only logs: sampled items for each test click.")
    sampler: Sampler = option(
        "popularity",
        "--sampler",
        "NAME",
        "Click-only logs: popularity or uniform; with 'unseen-' in front, never the user's own items.",
    )
    catalogue: bool = option(
        False, "--catalogue", "", "Click-only logs: rank each test click among all items."
    )

    def __post_init__(self) -> None:
        for name, value, low, high in (
            ("seeds", self.seeds, 1, _MOST_SEEDS),
            ("core", self.core or 0, 0, 2**31 - 1),
            ("negatives", self.negatives, 1, _MOST_NEGATIVES),
            *(("cutoffs", k, 1, 2**31 - 1) for k in self.cutoffs),
        ):
            if not low <= value <= high:
                raise InputError(f"--{name} must be between {low} and {high:,}, not {value}.")
        if self.sampler not in get_args(Sampler):
            raise InputError(
                f"There is no sampler named '{self.sampler}'. Choose from: {', '.join(get_args(Sampler))}."
            )

    def check_for_impressions(self) -> None:
        """Refuse the options that mean nothing where clicks are ranked against what was shown."""
        for name in ("core", "catalogue", "negatives", "sampler"):
            if (value := getattr(self, name)) and value != getattr(Protocol, name):
                raise InputError(
                    f"--{name} is for click-only logs. This log has non-clicks too, and its clicks are "
                    "ranked against those: leave the option out."
                )

    def following(self, paper: str | None, has_non_clicks: bool) -> "Protocol":
        """This protocol, with the FRec paper's split and k-core wherever the user has chosen none."""
        if paper is None:
            return self
        if paper != "frec":
            raise InputError(f"There is no protocol of a paper named '{paper}'. Use --paper frec.")
        return replace(
            self,
            split="per-user" if self.split is None else self.split,
            core=10 if self.core is None and not has_non_clicks else self.core,
        )
