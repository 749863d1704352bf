"""`wearout check`: show what is read from a log."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from wearout.cli.options import LogPaths
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions


def check(
    log: LogPaths,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    *,
    reading: ReadOptions,
    resources: Resources,
) -> None:
    """Show what is read from a log: its counts, and what was merged or set aside."""
    from wearout.api.workspace import open_workspace
    from wearout.execution.budget import CHECKING
    from wearout.execution.local.workspace import Source
    from wearout.execution.summary import summarise_buckets

    with open_workspace(resources) as space:
        summary = summarise_buckets(*space.read(CHECKING, Source(log, reading)))
    if as_json:
        print(json.dumps(asdict(summary), indent=2))
        return
    lines: list[tuple[str, str]] = [("layout", summary.layout)]
    counts = {"rows": summary.rows, "users": summary.users, "items": summary.items}
    counts |= {"slates": summary.impressions, "clicks": summary.clicks}
    lines += [(name, f"{count:,}") for name, count in counts.items()]
    lines += [("start", summary.start or "-"), ("end", summary.end or "-")]
    lines += [("merged", f"{count:,} {reason}") for reason, count in summary.merged.items()]
    lines += [("set aside", f"{count:,} {reason}") for reason, count in summary.set_aside.items()]
    print("\n".join(f"{name:<12} {value}" for name, value in lines))
