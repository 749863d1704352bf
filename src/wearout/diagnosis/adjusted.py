"""The findings that rest on the click model."""

from dataclasses import replace
from typing import Any

import numpy as np

from wearout.data.log import Log
from wearout.diagnosis.caps import advise
from wearout.diagnosis.click_model.model import ClickModel, Exposures
from wearout.diagnosis.click_model.poisson import Fit, fit
from wearout.diagnosis.click_model.selection_bias import (
    clicks_decide,
    rate_without_taste,
    reshow_ratio,
    without_feedback,
)
from wearout.diagnosis.curves import FatigueFactor, PositionCurve
from wearout.diagnosis.item_fatigue import fastest_wearing
from wearout.diagnosis.log_counts import LogCounts
from wearout.diagnosis.results import DiagnosisResults, Fatigue, ItemFatigue, Overview
from wearout.diagnosis.verdict import FAVOURED_ABOVE, NONE_ABOVE, data_needed, verdict_on
from wearout.metrics.intervals import COUNT, FEWEST_USERS, TOTAL, USERS, Estimate
from wearout.runtime.draws import sampled
from wearout.runtime.partitions import Partitions
from wearout.runtime.progress import task

_SAMPLE_ROWS, _SAMPLE_REPEATS, _SAMPLE_USERS = 1_000_000, 300_000, 2000
"""Caps, the reshow ratio and the frailty are worked out on a sample of users with about this much of each."""


def adjust(
    findings: DiagnosisResults,
    logs: Partitions[Log],
    exposures: Partitions[Exposures],
    model: ClickModel,
    survey: LogCounts,
    raw: tuple[np.ndarray, ...],
) -> DiagnosisResults:
    """Complete the findings. `raw` holds each fatigue factor's tallies."""
    log = findings.log
    with task("Fitting the click model"):
        model, fitted = _fit(exposures, model, raw, log.rows)
    repeats = raw[0][:, -1].sum(0)
    share = max(
        _SAMPLE_ROWS / max(log.rows, 1),
        _SAMPLE_REPEATS / max(repeats[COUNT], 1),
        _SAMPLE_USERS / max(log.users, 1),
    )
    sample = exposures.map(lambda bucket: bucket.of_users(sampled(bucket.design.user_keys, share))).persist()
    reshow = None
    if repeats[USERS] >= FEWEST_USERS and log.clicks:
        with task("Checking what is shown again"):
            reshow = reshow_ratio(sample, model)
            if reshow and clicks_decide(reshow):
                fitted = without_feedback(exposures, model, fitted)

    item, *wider = (FatigueFactor.of(fitted, model.levels(place), each) for place, each in enumerate(raw))
    others = {
        name: Fatigue(**_fatigue(factor, reshow, log)) if model.rivals else Fatigue(verdict="too little data")
        for name, factor in zip(model.wider, wider, strict=True)
    }
    favoured = reshow is not None and reshow.value > FAVOURED_ABOVE and reshow.above(1)
    fatigue = ItemFatigue(
        **_fatigue(item, reshow, log),
        adjusted_for=model.adjusted_for,
        entangled=not model.rivals,
        reshow_ratio=reshow,
        understated=favoured and "base_score" not in model.adjustments,
    )
    findings = replace(
        findings, item_fatigue=fatigue, category_fatigue=others.pop("category", None), group_fatigue=others
    )
    if "position" in model.adjustments and log.clicks:
        levels = model.levels(model.column("position"))
        findings = replace(findings, position_bias=PositionCurve.of(fitted, levels, model.plan.positions))
    if fatigue.pooled is None or (lost := item.clicks_lost()) is None:
        return findings

    with task("Weighing caps"):
        multipliers = item.by_views_and_gap(fitted.relative(model.levels(0)))
        fatigue = replace(fatigue, multipliers=tuple(map(tuple, multipliers.tolist())))
        if fatigue.verdict == "confounded" and fatigue.pooled:
            rate = np.clip(rate_without_taste(sample, model, fitted), fatigue.pooled.value, 1)
            fatigue = replace(fatigue, pooled_without_taste=float(rate))
        # Interest may rise before it falls, so that repeats do well on the whole and late ones badly.
        tiring = fatigue.verdict in ("fatigue", "confounded") or min(fatigue.high, default=1) < NONE_ABOVE
        return replace(
            findings,
            item_fatigue=fatigue,
            metrics=replace(findings.metrics, clicks_lost=lost),
            clicks_lost=log.clicks * lost.value / max(1 - lost.value, 1e-9),
            caps=advise(sample, model, fitted, _user_spread(survey), tiring=tiring),
            fastest_wearing=fastest_wearing(logs, exposures, model.plan.cells, fitted),
        )


def _fit(
    exposures: Partitions[Exposures], model: ClickModel, raw: tuple[np.ndarray, ...], rows: int
) -> tuple[ClickModel, Fit]:
    """The model and its fit; without rivals, if only they keep item fatigue from being measured."""
    designs = exposures.map(lambda bucket: bucket.design).persist()
    lanes = 64 if rows < 1_000_000 else 32 if rows < 3_000_000 else 16
    fits = []
    for each in (model, replace(model, rivals=False)):
        fits.append(
            fit(designs, each.covariances, len(model.plan.cells), len(raw) if each.rivals else 1, lanes)
        )
        if not FatigueFactor.of(fits[-1], model.levels(0), raw[0]).entangled():
            return each, fits[-1]
    return model, fits[0]


def _fatigue(factor: FatigueFactor, reshow: Estimate | None, log: Overview) -> dict[str, Any]:
    pooled = factor.pooled()
    verdict = verdict_on(pooled, reshow)
    needed = data_needed(pooled, factor.repeats, log.clicks / max(log.rows, 1))
    return {
        **vars(factor.curve()),
        "verdict": verdict,
        "repeats": int(factor.repeats[COUNT]),
        "repeat_clicks": int(factor.repeats[TOTAL]),
        "repeat_users": int(factor.repeats[USERS]),
        "pooled": pooled,
        "data_needed": needed if verdict == "too little data" else None,
        "by_user_group": factor.curves_by_user_group(),
        "recovery": factor.recovery(),
    }


def _user_spread(survey: LogCounts) -> float:
    """The squared coefficient of variation of clicks per user."""
    clicks, users = survey.histogram("user_clicks")
    return float(np.average(clicks**2, weights=users) / np.average(clicks, weights=users) ** 2 - 1)
