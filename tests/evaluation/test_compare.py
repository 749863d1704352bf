import json
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from tests.evaluation.logs_and_rankers import clicks, feed, fits  # noqa: F401
from wearout.api.compare import compare
from wearout.data.splits import SPLITS
from wearout.errors import InputError
from wearout.evaluation.papers.frec_tables import NETWORKS
from wearout.rankers.registry import RANKERS

pytestmark = pytest.mark.usefixtures("fits")


def cells(table):
    return {row[0]: dict(zip(table.header[1:], row[1:], strict=True)) for row in table.rows}


def reciprocal_ranks(scores, model):
    """By list, for scores without ties."""
    rank = pl.col(model).rank(descending=True).filter(pl.col("clicked") == 1).min()
    return scores.group_by("user_id", "impression_id").agg(value=1 / rank).drop_nulls()


@pytest.mark.parametrize("split", SPLITS)
def test_metrics_follow_from_the_scores_of_the_test_rows(split):
    compared = compare(feed(), "ctr,noisy", split=split)
    scores, found = compared.scores(), compared.results
    assert (found.split.name, found.split.test_rows) == (split, len(scores))
    assert found.models["noisy"].metrics["mrr"] == pytest.approx(
        reciprocal_ranks(scores, "noisy")["value"].mean()
    )
    assert found.models["ctr"].metrics["auc"] == pytest.approx(
        roc_auc_score(scores["clicked"], scores["ctr"])
    )
    assert ("one user's future" in found.tables[0].note) == (split in ("leave-one-out", "per-user"))


def test_results_json_has_each_models_metrics_and_time():
    model = json.loads(compare(feed(), "ctr").results.to_json())["models"]["ctr"]
    assert all(0 < model["metrics"][name] < 1 for name in ("mrr", "map", "auc", "gauc"))
    assert model["fit_seconds"] >= 0


def test_seeds_give_students_interval_and_welchs_test_against_the_best_baseline():
    found = compare(feed(), "logged,popular,ctr,noisy", seeds=5).results
    values = {name: [seed["mrr"] for seed in model.seeds] for name, model in found.models.items()}
    best, ours = max(("popular", "ctr"), key=lambda name: values[name][0]), values["noisy"]
    model, table = found.models["noisy"], cells(found.tables[0])
    low, high = stats.t.interval(0.95, 4, np.mean(ours), stats.sem(ours))
    assert len(set(ours)) == 5 and model.seed_intervals["mrr"] == pytest.approx((low, high))
    assert table["noisy"]["MRR"] == f"{np.mean(ours):.4f} ± {(high - low) / 2:.4f}"
    assert table["Best baseline"]["MRR"] == found.best_baselines["mrr"] == best
    # Against a model that no seed changes, Welch's test is the one-sample test.
    expected = stats.ttest_1samp(ours, values[best][0]).pvalue
    assert model.gains[best]["mrr"].seed_p_value == pytest.approx(expected)


def test_only_a_win_in_both_tests_is_starred_and_bold():
    log = feed(rows=40_000, item_strength=0.6, taste=0)
    won = compare(log, "popular,ctr,far", {"trees": 30}, seeds=4, baseline="ctr").results.tables[0]
    lost = compare(log, "far,ctr", {"trees": 30}, seeds=2, baseline="ctr").results.tables[0]
    assert cells(won)["far"]["AUC"].endswith("*") and (2, 1) in won.bold
    assert {row for row, _ in won.underlined} <= {0, 1}
    assert not lost.bold and not any("*" in cell for row in lost.rows for cell in row)


def test_the_papers_protocol_fills_in_only_what_was_not_given():
    paper = compare(clicks(), "popular,noisy", paper="frec").results
    assert (paper.split.name, paper.split.core) == ("per-user", 10)
    assert (
        "10-core" in paper.tables[0].note and "9 items from the 'popularity' sampler" in paper.tables[0].note
    )
    assert paper.tables[0].header == ("Model", "AUC", "GAUC", "HR@2", "HR@4", "NDCG@2", "NDCG@4", "MRR")
    own = compare(
        clicks(), "popular", paper="frec", split="time", core=0, sampler="uniform", negatives=20
    ).results
    assert (own.split.name, own.split.core) == ("time", None)
    assert "20 items from the 'uniform' sampler" in own.tables[0].note and "HR@10" in own.tables[0].header


def test_the_papers_protocol_ranks_against_what_was_ignored_where_the_log_has_it():
    split = compare(feed(), "ctr", paper="frec").results.split
    assert (split.name, split.core) == ("per-user", None) and "shown and ignored" in split.negatives


def test_the_papers_fourteen_networks_are_all_registered():
    assert len(set(NETWORKS)) == 14 and set(NETWORKS) <= RANKERS.keys()


def test_without_ctr_or_popular_a_papers_conclusion_is_against_the_best_baseline():
    found = compare(feed(), "logged,cap,noisy", {"noise": 100, "cap": 50}, paper="frec").results
    assert found.baseline == "cap" and "noisy" in found.conclusion and "logged" not in found.conclusion


def test_the_core_is_what_gets_split():
    rare = clicks().head(1).with_columns(item_id=pl.lit(999_999).cast(clicks()["item_id"].dtype))
    for core in (0, 5):
        scores = compare(pl.concat([clicks(), rare]), "popular", core=core, sampler="uniform").scores()
        assert (999_999 in scores["item_id"]) == (core == 0)


@pytest.mark.parametrize("options", [{}, {"sampler": "uniform"}, {"catalogue": True}])
def test_the_table_says_when_the_negatives_handicap_popular(options):
    note = compare(clicks(), "popular", **options).results.tables[0].note
    assert ("inflates any gain" in note) == (not options)


def test_a_headline_against_popular_says_that_the_negatives_handicap_it():
    found = compare(clicks(), "popular,frec", settings={"frec.epochs": 1}).results
    assert "which handicaps popular" in found.conclusion


@pytest.mark.parametrize("sampler", ["popularity", "unseen-uniform"])
def test_catalogue_metrics_follow_from_each_clicks_rank(sampler):
    compared = compare(
        clicks(), "noisy", catalogue=True, core=3, sampler=sampler, split="leave-one-out", seeds=2
    )
    ranks, model = compared.scores(), compared.models["noisy"]
    assert model.seeds[0]["mrr"] == pytest.approx((1 / ranks["noisy_rank"]).mean())
    assert model.seeds[1]["hr@10"] == pytest.approx((ranks["noisy_2_rank"] <= 10).mean())
    assert "whole catalogue" in compared.results.tables[0].note


@pytest.mark.parametrize(
    ("settings", "why"), [({"fail_at_seed": 1}, "MemoryError: no room"), ({"spoilt": True}, "not finite")]
)
def test_a_model_that_fails_with_any_seed_is_named_and_the_others_are_kept(settings, why):
    compared = compare(feed(), "popular,noisy,ctr", settings, seeds=2)
    found = compared.results
    assert list(found.models) == ["logged", "popular", "ctr"] and why in found.failures["noisy"]
    assert why in found.notes[0] and cells(found.tables[0])["noisy"]["MRR"] == "failed"
    assert "noisy" not in compared.scores().columns


def test_the_failure_of_the_only_model_is_raised():
    with pytest.raises(MemoryError):
        compare(feed(), "noisy", {"fail_at_seed": 0}, paper="frec")


def test_models_keep_the_order_in_which_they_were_named():
    assert list(compare(feed(), "auto,ctr", {"trees": 5}, baseline="ctr").models) == ["auto", "ctr"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"core": 5}, "--core is for click-only"),
        ({"catalogue": True}, "--catalogue is for click-only"),
        ({"negatives": 99}, "--negatives is for click-only"),
        ({"sampler": "uniform"}, "--sampler is for click-only"),
        ({"sampler": "best"}, "no sampler named"),
        ({"seeds": 0}, "--seeds must be between"),
        ({"cutoffs": (2, 2**70)}, "--cutoffs must be between"),
        ({"split": ""}, "no split named"),
        ({"paper": "bert"}, "no paper named"),
        ({"paper": "far"}, "chooses its own models"),
    ],
)
def test_bad_options_are_refused_before_any_fit(options, words, fits):  # noqa: F811
    with pytest.raises(InputError, match=words):
        compare(feed(), "noisy", **options)
    assert not fits


def test_a_log_without_test_clicks_says_so():
    late = pl.col("timestamp") >= pl.col("timestamp").quantile(0.75)
    log = feed().drop("click_time").with_columns(clicked=pl.when(late).then(0).otherwise("clicked"))
    found = compare(log, "ctr,noisy", seeds=2).results
    assert "too few clicks" in found.conclusion and found.models["ctr"].metrics["mrr"] is None
    assert json.loads(found.to_json())["split"]["test_clicks"] == 0


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("outcomes", ["mixed", "none", "all", "clicks only"])
@pytest.mark.parametrize(("rows", "list_length"), [(1, 1), (3, 1), (8, 1), (12, 2)])
def test_a_handful_of_rows_ends_in_a_result_or_a_clear_refusal(rows, list_length, outcomes, split):
    place = np.arange(rows)
    log = pl.DataFrame(
        {
            "user_id": place // list_length % 2,
            "item_id": place % 5,
            "timestamp": [datetime(2024, 1, 1) + timedelta(days=2 * int(i // list_length)) for i in place],
            "clicked": {"mixed": place % 3 == 0, "none": place < 0}.get(outcomes, place >= 0),
        }
    )
    log, models = (log.drop("clicked"), "popular,noisy") if outcomes == "clicks only" else (log, "ctr,noisy")
    try:
        compared = compare(log, models, split=split, seeds=2)
    except InputError as error:
        assert any(words in str(error) for words in ("--split", "click")), error
    else:
        assert not compared.results.failures and len(compared.scores())
        assert "better" not in json.loads(compared.results.to_json())["conclusion"]
        assert "<table" in compared.html()
