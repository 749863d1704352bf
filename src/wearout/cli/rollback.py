"""`wearout rollback`: bring back an earlier model."""

from typing import Annotated

import typer


def rollback(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A saved model's folder.")],
    to: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="An earlier model's id, as /healthz shows it; else the previous one."
        ),
    ] = None,
) -> None:
    """Bring back the model that was in a folder before. A running server switches to it."""
    from wearout.rankers import model_history

    print(f"{model} now holds the model {model_history.rollback(model, to=to)}.")
