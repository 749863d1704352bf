import json

import pytest

from tests.evaluation.logs_and_rankers import TINY, clicks, feed, fits  # noqa: F401
from wearout.api.compare import compare
from wearout.api.study import study
from wearout.errors import InputError
from wearout.evaluation.papers.variants import Sweep
from wearout.io.read import read_log

# ruff: noqa: F811


def test_each_ablation_changes_one_setting_and_is_charted():
    pytest.importorskip("torch")
    found = study("ablations", clicks(), settings=TINY | {"window": 4}).results
    whole, *rest = found.comparison.models.values()
    changes = [{k: v for k, v in model.settings.items() if v != whole.settings[k]} for model in rest]
    assert changes == [{"fusion": False}, {"fatigue_gates": False}, {"cross": False}, {"alpha": 0}]
    assert [figure.y_title for figure in found.figures] == ["MRR", "NDCG@2", "AUC", "GAUC"]
    charted = [point.value for point in found.figures[2].series["frec"]]
    assert charted == [model.metrics["auc"] for model in (whole, *rest)] and len(set(charted)) > 1


def test_a_sweep_gives_what_compare_gives_and_fits_equal_settings_once(fits):
    vary = {"noise": "0.5,3", "noisy.retention_days": [28, 1]}
    found = study("sweep", feed(), "noisy", vary=vary, seeds=2).results
    assert len(fits) == 3 * 2
    by_noise, alone = found.figures[0], compare(feed(), "noisy", {"noise": 3}, seeds=2).models["noisy"]
    point = by_noise.series["noisy"][1]
    assert by_noise.x == ("0.5", "3") and found.figures[-1].x == ("28", "1")
    assert (point.value, point.low, point.high) == (alone.metrics["mrr"], *alone.seed_intervals["mrr"])


def test_a_value_that_fails_leaves_a_gap(fits):
    studied = study("sweep", feed(), "noisy", vary={"fail_at_seed": [0, 1]})
    points = json.loads(studied.results.to_json())["figures"][0]["series"]["noisy"]
    assert [point["value"] is None for point in points] == [True, False]
    assert "no room for &lt;b&gt;" in studied.html()


def test_frecs_sweep_is_by_default_of_the_kernel_width_and_the_window():
    pytest.importorskip("torch")
    entries = Sweep("frec", read_log(clicks()), {}, {}).specs
    assert entries["kernel_width=1"].settings.kernel_width == 1 and entries["window=60"].settings.window == 60
    assert entries["kernel_width=5"] == entries["window=40"]


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("figure5", {}, "no study named"),
        ("ablations", {"models": "far"}, "leave out --models"),
        ("ablations", {"vary": {"alpha": "1,2"}}, "--vary is for"),
        ("sweep", {"models": "far"}, "Name a setting"),
        ("sweep", {"models": "auto"}, "no settings of its own"),
        ("sweep", {"models": "far,ctr"}, "one model"),
        ("sweep", {"models": "far", "vary": {"leaves": "8,8"}}, "two values or more"),
        ("sweep", {"models": "far", "vary": {"leaves": "8,1"}}, "leaves='1'"),
        ("sweep", {"models": "far", "vary": {"leafs": "8,9"}}, "Did you mean"),
        ("proxy", {"user": 1}, "--user is for"),
        ("case", {"seeds": 2}, "leave out --seeds"),
    ],
)
def test_a_study_that_cannot_work_is_refused(name, options, words):
    with pytest.raises(InputError, match=words):
        study(name, feed(), **options)
