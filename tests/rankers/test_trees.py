import numpy as np
import polars as pl
import pytest

import wearout
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.validation import ValidationRows
from wearout.features.batch import Batch
from wearout.features.far import FEATURES
from wearout.metrics.ranking import auc
from wearout.training.model_selector import ModelSelector, training_on_all
from wearout.training.specs import model_specs


@pytest.fixture(scope="module")
def feed():
    return wearout.simulate(rows=120_000, seed=3, item_strength=0.4, click_rate=0.1)


def random_log(rows, list_length, seed=0):
    random = np.random.default_rng(seed)
    visit = np.arange(rows) // list_length
    return pl.DataFrame(
        {
            "user_id": visit % 300,
            "item_id": random.integers(200, size=rows) if list_length < 200 else np.arange(rows),
            "timestamp": 1_700_000_000 + 20 * visit,
            "clicked": random.random(rows) < 0.3,
        }
    )


def test_far_has_the_papers_34_features_and_its_groups_select_among_them(feed):
    assert len(set(FEATURES)) == 34
    ranker = wearout.train(feed.log, "far", groups="ctr,item", trees=1).ranker
    assert ranker.encoder.features == ("ctr", "views_before", "clicks_before")
    assert ranker.inputs == frozenset()


def test_the_papers_preset_grows_its_100_trees_of_20_leaves():
    forest = wearout.train(random_log(5000, 10), "far", preset="paper").ranker.forest
    assert len(forest) == 100
    assert forest.text.count("num_leaves=20\n") == 100


def test_fatigue_features_beat_ctr_where_users_tire(feed):
    models = wearout.compare(feed.log, "ctr,far,far-plus", fractions=(5, 1, 4)).models
    assert models["far"].gains["ctr"]["mrr"].difference.low > 0
    assert models["far-plus"].gains["ctr"]["mrr"].difference.low > 0


@pytest.mark.parametrize("name", ["far", "far-plus"])
def test_explain_blames_fatigue_for_repeats_alone(feed, name):
    why = wearout.train(feed.log, name).ranker.explain(Batch.of(feed.log))
    assert not why["fatigue"][why["views_before"] == 0].any()
    assert why["fatigue"][why["views_before"] >= 5].mean() < -0.2


@pytest.mark.parametrize("list_length", [1, 10])
def test_random_labels_give_an_auc_near_a_half(list_length):
    for model in wearout.compare(random_log(30_000, list_length), "ctr,far,far-plus").models.values():
        assert model.metrics["auc"] == pytest.approx(0.5, abs=0.025)


def test_slates_of_one_item_train_pointwise_and_report_log_loss():
    log = random_log(5000, 1)
    assert not wearout.train(log, "far").ranker.listwise
    assert set(wearout.compare(log, "far").models["far"].metrics) == {"item_auc", "auc", "gauc", "log_loss"}


def test_a_slate_of_10001_items_trains():
    ranker = wearout.train(random_log(30_003, 10_001), "far", trees=2, patience=0).ranker
    assert ranker.listwise


@pytest.mark.parametrize("name", ["ctr", "cap", "discount", "far", "far-plus", "auto"])
@pytest.mark.parametrize("clicked", [False, True])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_log_with_one_outcome_gives_a_model_with_finite_scores(name, clicked, rows):
    log = random_log(rows, 4).with_columns(clicked=clicked)
    read = wearout.read_log(log)  # `train` refuses it, but a comparison's training rows may be like this.
    training = training_on_all(read, 0)
    selector = ModelSelector(training, ValidationRows(training, Protocol()))
    fitted = selector.fit(model_specs([name], read, {})[name])
    assert wearout.Model(fitted.ranker).rank(log, history=log)["score"].is_finite().all()


def test_a_publication_time_that_training_lacked_changes_no_score(feed):
    bare = feed.frame.drop("published")
    model = wearout.train(bare, "far", trees=20, patience=0)
    assert model.rank(feed.frame.tail(50), feed.frame)["score"].equals(
        model.rank(bare.tail(50), bare)["score"]
    )


def test_far_plus_scores_follow_the_position_free_truth_and_not_the_slot(feed):
    late, truth = feed.log.time > np.quantile(feed.log.time, 0.7), np.log(feed.truth.position_free)
    errors = {}
    for debias in (True, False):
        ranker = wearout.train(feed.log.take(~late), "far-plus", debias=debias).ranker
        errors[debias] = ranker.score(Batch.of(feed.log, late)) - truth[late]
    slopes = {
        debias: np.polyfit(np.log(feed.log.position[late]), error, 1)[0] for debias, error in errors.items()
    }
    assert slopes[True] > slopes[False] + 0.03
    assert errors[True].std() < errors[False].std() + 0.02


@pytest.mark.parametrize("name", ["far", "far-plus"])
def test_trees_learn_from_a_named_feature_and_ask_for_it(name, tmp_path):
    random = np.random.default_rng(1)
    tab = random.integers(2, size=20_000)
    frame = random_log(20_000, 1).with_columns(
        tab=pl.Series(["home", "7"]).gather(tab), clicked=random.random(20_000) < 0.2 + 0.4 * tab
    )
    wearout.train(wearout.read_log(frame, features=["tab"]), name).save(tmp_path / "model")
    model = wearout.load(tmp_path / "model")
    ranked = model.rank(frame, frame)
    assert auc(ranked["score"].to_numpy(), frame["clicked"].to_numpy()) > 0.67
    sevens = ranked.filter(tab="7")
    assert model.rank(sevens.drop("score", "rank"), frame)["score"].to_list() == pytest.approx(
        sevens["score"].to_list()
    )
    with pytest.raises(wearout.InputError, match="tab"):
        model.rank(frame.drop("tab"), frame)


@pytest.mark.parametrize(
    "column",
    [
        pl.col("noise") + 4 * pl.col("clicked").cast(int),  # Like a play time.
        pl.col("clicked") & (pl.col("noise") > 1.5),  # Like a like: rare, and only with a click.
        pl.when("clicked").then("noise"),  # Missing without a click.
        pl.when(pl.col("clicked") & (pl.col("noise") > 1)).then(pl.lit("shared")).otherwise(pl.lit("no")),
    ],
)
def test_a_feature_that_gives_the_label_away_is_refused(column):
    frame = random_log(10_000, 5).with_columns(noise=np.random.default_rng(2).normal(size=10_000))
    log = wearout.read_log(frame.with_columns(seconds=column), features=["noise", "seconds"])
    with pytest.raises(wearout.InputError, match="--feature seconds gives the label away"):
        wearout.train(log, "far-plus")


def test_fusion_trees_learn_only_from_rows_that_the_network_has_not_seen(monkeypatch):
    pytest.importorskip("torch")
    from wearout.rankers.trees import base as trees
    from wearout.rankers.trees import fusion

    seen, fit, sample = {}, fusion.Frec.fit, trees.sample_rows

    def fit_network(training, settings):
        seen["network"] = training.log.time
        return fit(training, settings)

    def sample_rows(training, mask, *rest):
        seen.setdefault("trees", training.log.time[mask])
        return sample(training, mask, *rest)

    monkeypatch.setattr(fusion.Frec, "fit", fit_network)
    monkeypatch.setattr(trees, "sample_rows", sample_rows)
    ranker = wearout.train(random_log(2000, 5), "fusion", epochs=1, history_length=5).ranker
    assert seen["network"].max() < seen["trees"].min()
    assert {"frec_odds", "frec_fatigue"} < set(ranker.encoder.features)


@pytest.mark.parametrize("name", ["far", "far-plus", "fusion"])
def test_without_fatigue_a_score_does_not_depend_on_which_items_its_user_ignored(name):
    pytest.importorskip("torch")
    log = random_log(1500, 5).with_columns(pl.col("user_id") % 20)
    small = {"trees": 5, "patience": 0, "leaf_rows": 5} | (
        {"epochs": 1, "history_length": 5} if name == "fusion" else {}
    )
    blind = {"groups": "ctr,context"} if name == "far" else {"fatigue": False}
    model = wearout.train(log, name, small | blind)
    assert model.ranker.settings == model.ranker.settings.model_copy(update=model.ranker.without_fatigue())
    asked = pl.DataFrame({"user_id": 0, "item_id": [1, 2], "timestamp": 1_700_010_000})

    def after_ignoring(*items):
        shown = pl.DataFrame(
            {"user_id": [0, 999], "item_id": items, "timestamp": 1_700_009_000, "clicked": False}
        )
        return model.rank(asked, pl.concat([log, shown], how="vertical_relaxed"))["score"].to_list()

    assert after_ignoring(1, 2) == after_ignoring(2, 1)
