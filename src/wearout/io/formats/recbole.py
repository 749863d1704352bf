"""RecBole's atomic files, whose headers give each column's type, as in `user_id:token`."""

import polars as pl

from wearout.io.formats.format import Format
from wearout.io.sources.table import Table

_QUOTED = r"""'[^']*'|"[^"]*\""""


def _tokens(column: pl.Series, has_commas: bool) -> pl.Series:
    """Amazon writes `'Hair Care', 'Beauty'`, Anime `Slice of Life, Drama`, and the rest `Comedy Drama`."""
    text = pl.col("text")
    unquoted = text.str.extract_all(_QUOTED).list.eval(pl.element().str.slice(1).str.head(-1))
    split = text.str.extract_all("[^,]+" if has_commas else r"\S+").list.eval(pl.element().str.strip_chars())
    tokens = pl.when(text.str.contains(f"^(?:{_QUOTED})")).then(unquoted).otherwise(split)
    return column.cast(pl.String).to_frame("text").select(tokens.alias(column.name)).to_series()


def _with_token_lists(table: Table) -> Table:
    sequences = [name for name in table.columns if name.endswith(":token_seq")]
    with_commas = {
        name
        for batch in (table.batches(sequences) if sequences else ())
        for name in sequences
        if batch[name].cast(pl.String).str.contains(", ", literal=True).any()
    }

    def change(batch: pl.DataFrame) -> pl.DataFrame:
        return batch.with_columns(
            _tokens(batch[name], name in with_commas) for name in sequences if name in batch.columns
        )

    return table.derived(table.columns, [], change)


FORMAT = Format(
    logs=("*.inter",),
    items=("*.item",),
    users=("*.user",),
    columns={"category": ["category", "class", "genre", "categories"]},
    reshape=lambda tables, options: [_with_token_lists(table) for table in tables],
    reshape_side=_with_token_lists,
)
