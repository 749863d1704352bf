"""`wearout recommend`: find each user's best items in the catalogue."""

from pathlib import Path
from typing import Annotated

import typer

from wearout.cli.options import OutFile, PolicyPath
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions
from wearout.policies.policy import Policy


def recommend(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A saved model's folder.")],
    history: Annotated[
        list[str], typer.Option(metavar="LOG", help="What users have met so far. Repeatable.")
    ],
    out: OutFile,
    k: Annotated[int, typer.Option("-k", "--k", min=1, metavar="N", help="Items for each user.")] = 10,
    skip_clicked: Annotated[
        bool, typer.Option("--skip-clicked", help="Leave out what a user has clicked.")
    ] = False,
    exact: Annotated[bool, typer.Option("--exact", help="Score every item, however many there are.")] = False,
    surface: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where the items will be shown, such as push.")
    ] = None,
    policy_path: PolicyPath = None,
    *,
    policy: Policy,
    reading: ReadOptions,
    resources: Resources,
) -> None:
    """Write each user's top items from the whole catalogue."""
    from wearout.api import recommend as workflow
    from wearout.rankers.bundle import load_ranker

    ranker = load_ranker(model)
    rows = workflow.recommend(
        ranker,
        history,
        k,
        skip_clicked=skip_clicked,
        exact=exact,
        surface=surface,
        policy=policy.with_file(policy_path),
        out=out,
        options=reading,
        **vars(resources),
    )
    print(f"Wrote {rows:,} rows to {out}")
