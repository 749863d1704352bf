"""`wearout simulate`: write a simulated log, or run a closed-loop trial."""

from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wearout.cli.options import OutFile, SettingOptions, pairs
from wearout.errors import InputError
from wearout.policies.policy import Policy
from wearout.runtime.options import option

if TYPE_CHECKING:
    from wearout.simulation.settings import FeedSettings

Rows = Annotated[int | None, typer.Option("--rows", metavar="N", help="About how many rows the feed has.")]
FeedSeed = Annotated[int | None, typer.Option("--seed", metavar="N", help="Fixes every random draw.")]


@dataclass(frozen=True)
class TrialOptions:
    models: tuple[str, ...] = option(
        (),
        "--model",
        "NAME=DIR",
        "An arm: a saved model, 'upstream' or 'oracle'. NAME= is optional. Repeatable.",
    )
    policies: tuple[str, ...] = option(
        (),
        "--policy",
        "FILE",
        "Rules for every arm but the control. For one arm: NAME=FILE, or as in NAME.cap=3. Repeatable.",
    )
    days: float | None = option(None, "--trial-days", "N", "How long the trial runs (7).")
    report: Path | None = option(None, "--report", "DIR", "A folder for the report.")


def simulate(
    out: OutFile, rows: Rows = None, seed: FeedSeed = None, *, settings: SettingOptions, trial: TrialOptions
) -> None:
    """Write a simulated log whose true click probabilities are known, or try saved models on its users.

    For example: --set scenario=app, --set fatigue=false, --set ranker=personalised, --set list_length=1.

    With --model, the arms choose the lists for the days after that log ends. The first arm is the control.
    """
    from wearout.runtime.settings import parse_settings
    from wearout.simulation.files import side_table_path, write_feed
    from wearout.simulation.settings import FeedSettings

    flags = {name: value for name, value in {"rows": rows, "seed": seed}.items() if value is not None}
    feed = parse_settings(FeedSettings, settings.values() | flags)
    if trial.models or trial.policies:
        _run_trial(trial, feed, out)
        return
    if trial != TrialOptions():
        raise InputError("--trial-days and --report are for a trial. Name its arms with --model DIR.")
    written = write_feed(feed, out)
    print(f"Wrote {written:,} simulated rows to {out}. The columns that begin with true_ hold the truth.")
    if feed.is_app:
        items, identities = side_table_path(out, "items"), side_table_path(out, "identities")
        print(f"Its items are in {items}, and its anonymous ids in {identities}.")


def _run_trial(options: TrialOptions, feed: "FeedSettings", out: Path) -> None:
    from wearout.api.trial import run_trial
    from wearout.cli.printing import print_findings
    from wearout.evaluation.results import ResultsTable
    from wearout.io.tables import check_table_path
    from wearout.report.trial import figure_to_believe, headline, size_verdict, table
    from wearout.runtime.outputs import check_folder
    from wearout.simulation.loop import Arm
    from wearout.simulation.settings import TRIAL_DAYS

    check_table_path(out)
    if options.report:
        check_folder(options.report)
    models = _named(options.models or ("upstream",))
    policies = _policies(options.policies, list(models))
    arms = {name: Arm(model, policies[name]) for name, model in models.items()}
    result = run_trial(arms, TRIAL_DAYS if options.days is None else options.days, feed)
    if options.report:  # First, since the log may go inside it.
        result.save(options.report)
    result.write(out)
    shown = table(result.arms)
    printed = ResultsTable(shown.title, tuple(shown.header), tuple(map(tuple, shown.rows)), shown.note)
    advice = f"{figure_to_believe().title} {size_verdict(result.arms).title}"
    written = f"Wrote {len(result.frame):,} simulated rows to {out}."
    print_findings(headline(result.arms).title, [printed], [advice, written])
    if options.report:
        print(f"Report: {options.report / 'report.html'}")


def _named(texts: tuple[str, ...]) -> dict[str, str]:
    """Each arm's model. An arm with no name takes its folder's, or its whole path if others share that."""
    parts = [text.split("=", 1) if "=" in text and not Path(text).is_dir() else ("", text) for text in texts]
    folders = Counter(Path(model).name for name, model in parts if not name)
    models: dict[str, str] = {}
    for given, model in parts:
        name = given.strip() or (Path(model).name if folders[Path(model).name] == 1 else "") or model
        if name in models:
            raise InputError(f"Two arms are called '{name}'. Name them apart, as in --model other={model}.")
        models[name] = model
    return models


def _policies(texts: tuple[str, ...], arms: list[str]) -> dict[str, Policy]:
    """Each arm's policy, from the values of `--policy`."""
    from pydantic import create_model

    from wearout.runtime.settings import parse_settings

    given: dict[str, dict[str, str]] = {arm: {} for arm in arms}
    shared = [text for text in texts if "=" not in text or Path(text).is_file()]
    if len(shared) > 1:
        raise InputError("--policy gives several files for the same arms. Write NAME=FILE for each arm.")
    files = dict.fromkeys(arms[1:] or arms, shared[0]) if shared else {}
    for key, value in pairs([text for text in texts if text not in shared], "--policy").items():
        if key in arms:
            files[key] = value
            continue
        arm, _, setting = key.rpartition(".")
        if arm not in given:
            raise InputError(
                f"--policy {key}={value} names no arm. Write ARM=FILE or ARM.{setting}={value}; "
                f"the arms are: {', '.join(arms)}."
            )
        given[arm][setting] = value
    typed = create_model(
        "Policy", **{field.name: (field.type, field.default) for field in fields(Policy) if field.metadata}
    )  # type: ignore[call-overload]
    return {
        arm: Policy(**dict(parse_settings(typed, values, arm))).with_file(files.get(arm))
        for arm, values in given.items()
    }
