"""`wearout promote`: serve a model that the server refused as worse."""

from typing import Annotated

import typer


def promote(model: Annotated[str, typer.Argument(metavar="MODEL", help="A saved model's folder.")]) -> None:
    """Force servers to take a folder's model, even if it ranks recent events worse than the served one."""
    from wearout.rankers import model_history

    print(f"Servers of {model} will take the model {model_history.promote(model)} without comparing it.")
