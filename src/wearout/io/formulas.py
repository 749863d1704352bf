"""Escaping the text in a CSV that a spreadsheet would run as a formula, and undoing that on reading."""

import polars as pl

_FORMULA = r"(?s)'*\s*(?:=|[-+@].*[^\w.,-]|[-+][A-Z]{1,3}[0-9]+$)"
"""Text that starts with `=`; or with a sign or `@`, and goes on to an operator or call, or names a cell.

Leading apostrophes are allowed for, so that text which looks escaped already is escaped again.
"""


def escape_formulas(column: pl.Series) -> pl.Series:
    """Put an apostrophe before each formula. Ids such as `-7` and `@ada` stay as they are."""
    return column.str.replace(f"^{_FORMULA}", "'$0") if column.dtype == pl.String else column


def unescape_formulas(column: pl.Series) -> pl.Series:
    """The inverse of `escape_formulas`."""
    if column.dtype == pl.String and column.str.starts_with("'").any():
        return column.str.replace(f"^'({_FORMULA})", "$1")
    return column
