"""The columns that wearout adds to a caller's table, and new names for those that they would hide."""

from collections.abc import Collection

import numpy as np
import polars as pl

from wearout.policies.engine import PolicyEngine
from wearout.policies.policy import Policy


def added_columns(policy: Policy) -> pl.Schema:
    """The columns that ranking adds to a table."""
    held_by = {"held_by": pl.String()} if policy.named_rules else {}
    return pl.Schema({"score": pl.Float64(), "rank": pl.Int64(), **held_by})


def held_by_column(engine: PolicyEngine, held: np.ndarray) -> pl.Series:
    """For some rows of `Ordering.held`, the names of the rules with "|" between them. Null if none holds."""
    names = pl.DataFrame({str(number): column for number, column in enumerate(held.T)}).select(
        pl.concat_str(
            (pl.when(pl.nth(number)).then(pl.lit(name)) for number, name in enumerate(engine.names)),
            separator="|",
            ignore_nulls=True,
        )
    )
    return names.to_series().replace("", None).alias("held_by")


def names_aside(ours: Collection[str], columns: Collection[str]) -> dict[str, str]:
    """A free name, such as `input_ctr`, for each of the caller's `columns` that one of `ours` would hide."""
    names = {}
    for name in ours:
        if name in columns:
            names[name] = f"input_{name}"
            while names[name] in columns:
                names[name] += "_"
    return names
