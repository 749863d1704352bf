"""`wearout rank`: score and order a table of candidates."""

from pathlib import Path
from typing import Annotated

import typer

from wearout.cli.options import OutFile, PolicyPath
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions
from wearout.policies.policy import Policy


def rank(
    model: Annotated[
        Path,
        typer.Argument(metavar="MODEL", help="A saved model's folder, or 'upstream' for base_score alone."),
    ],
    candidates: Annotated[
        list[str], typer.Argument(metavar="CANDIDATES", help="A log that needs no clicks.")
    ],
    history: Annotated[
        list[str], typer.Option(metavar="LOG", help="What users have met so far: files, folders or globs.")
    ],
    out: OutFile,
    policy_path: PolicyPath = None,
    *,
    policy: Policy,
    reading: ReadOptions,
    resources: Resources,
) -> None:
    """Score and rank candidates. Each row sees only the history before its time."""
    from wearout.api import rank as workflow
    from wearout.rankers.bundle import load_ranker

    policy = policy.with_file(policy_path)
    rows = workflow.rank(load_ranker(model), candidates, history, policy, reading, resources, out)
    print(f"Wrote {rows:,} rows to {out}")
