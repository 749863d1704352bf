"""`wearout export`: write a store's events as a log."""

from contextlib import closing
from typing import Annotated

import typer

from wearout.cli.options import OutFile


def export(
    store: Annotated[
        str, typer.Argument(metavar="STORE", envvar="WEAROUT_STORE", help="An SQLite file or a Redis URL.")
    ],
    out: OutFile,
) -> None:
    """Write a store's events as a log, for retraining. The server may go on running."""
    from wearout.io.tables import check_table_path
    from wearout.serving import export as exporting
    from wearout.serving.stores import open_store

    check_table_path(out)
    with closing(open_store(store, create=False)) as opened:
        written = exporting.export(opened, out)
    print(f"Wrote {written} to {out}")
    if written.embeddings:
        print(f"Wrote the embeddings to {written.embeddings}; give it as --items.")
