"""RecBole's atomic files, whose headers give each column's type, as in `user_id:token`."""

import polars as pl

from wearout.io.formats.format import Format
from wearout.io.sources.table import Table


def _first_tokens(table: Table) -> Table:
    sequences = [name for name in table.columns if name.endswith(":token_seq")]

    def change(batch: pl.DataFrame) -> pl.DataFrame:
        present = (name for name in sequences if name in batch.columns)
        return batch.with_columns(batch[name].cast(pl.String).str.extract(r"(\S+)") for name in present)

    return table.derived(table.columns, [], change)


FORMAT = Format(
    logs=("*.inter",),
    items=("*.item",),
    users=("*.user",),
    columns={"category": ["category", "class", "genre", "categories"]},
    reshape=lambda tables, options: [_first_tokens(table) for table in tables],
    reshape_side=_first_tokens,
)
