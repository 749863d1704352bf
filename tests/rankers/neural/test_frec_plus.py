"""`frec-plus` on a small simulated app, whose items have embeddings."""

import numpy as np
import polars as pl
import pytest

torch = pytest.importorskip("torch")

import wearout  # noqa: E402
from tests.rankers.neural.logs import SMALL, START, tastes, training  # noqa: E402
from wearout.features.batch import Batch  # noqa: E402
from wearout.rankers.neural.kernels.network import FusedFrecPlus  # noqa: E402
from wearout.rankers.neural.models.frec_plus import FrecPlusNetwork  # noqa: E402
from wearout.rankers.neural.ranker import FrecPlus  # noqa: E402
from wearout.rankers.neural.settings import FrecPlusSettings, FrecSettings  # noqa: E402
from wearout.rankers.neural.side_inputs import CONTENT_WIDTH, SideInputs  # noqa: E402
from wearout.rankers.neural.training.corpus import Corpus  # noqa: E402
from wearout.rankers.neural.training.trainer import Trainer  # noqa: E402
from wearout.training.specs import auto_candidates  # noqa: E402

SETTINGS = FrecPlusSettings(**SMALL | {"epochs": 1})


@pytest.fixture(scope="module")
def app():
    return wearout.simulate(scenario="app", rows=4000, seed=2)


@pytest.fixture(scope="module")
def ranker(app):
    return FrecPlus.fit(training(app.log), SETTINGS)


def trainer_and_sample(network_type, ranker, log):
    """A trainer with the ranker's weights, and one step's examples."""
    corpus, rng = Corpus.of(training(log), SETTINGS, ranker.side_inputs), np.random.default_rng(0)
    trainer = Trainer(network_type, SETTINGS, corpus, 0, torch.device("cpu"))
    trainer.network.load_state_dict({name: torch.tensor(array) for name, array in ranker.weights.items()})
    return trainer, trainer.examples.sample(trainer.examples.steps(rng)[0], rng)


def test_the_saved_model_scores_like_plain_pytorch_on_the_trainers_inputs(app, ranker, tmp_path):
    wearout.Model(ranker).save(tmp_path / "model")
    loaded = wearout.load(tmp_path / "model").ranker
    assert loaded.inputs == {"category", "embedding", "base_score", "surface", "kind", "country"}
    assert loaded.segments == {"kind", "country"}
    trainer, sample = trainer_and_sample(FrecPlusNetwork, ranker, app.log)
    step, network = trainer.tensors(sample, np.random.default_rng(0), 0), trainer.network.eval()
    with torch.no_grad():
        expected = (network(step.history, step.candidates) + network.offset).numpy()
    assert loaded.score(Batch.of(app.log))[sample.row] == pytest.approx(expected, abs=1e-4)


def test_live_scores_equal_offline_ones(app, ranker):
    user = app.frame["user_id"].value_counts().sort("count", "user_id")["user_id"][-1]
    events = app.frame.filter(pl.col("user_id") == user).drop(pl.selectors.starts_with("true_"))
    home = events.filter(pl.col("surface") == "home", "viewed")
    slate = home.filter(pl.col("timestamp") == home["timestamp"].max())
    model = wearout.Model(ranker)
    offline = model.rank(slate, history=events, items=app.items)
    with wearout.Reranker(model, history=events, items=app.items) as live:
        candidates = slate.select("item_id", "base_score", "country").to_dicts()
        online = live.rank(user, candidates, timestamp=slate["timestamp"][0], surface="home")
    found = {item.item_id: item.score for item in online.items}
    assert [found[item] for item in offline["item_id"]] == pytest.approx(offline["score"].to_list(), abs=1e-5)


def test_the_kernels_give_plain_pytorchs_gradients(app, ranker):
    gradients = []
    for network_type in (FrecPlusNetwork, FusedFrecPlus):
        trainer, sample = trainer_and_sample(network_type, ranker, app.log)
        trainer.compute_gradients(sample, np.random.default_rng(0))
        assert trainer.network.content.weight.grad.any()
        gradients.append(torch.cat([weights.grad.flatten() for weights in trainer.optimizer.dense]))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def new_items_after(shown, app):
    """A batch of one new item for each of some users, who have ignored the new items that `shown` lists.

    Items that begin with "copy" are near-duplicates of the candidate. All have one category.
    """
    rng, ids = np.random.default_rng(0), ["candidate", *sorted({item for items in shown for item in items})]
    vectors = rng.normal(size=(len(ids), 32))
    copies = np.char.startswith(ids, "copy")
    vectors[copies] = vectors[0] + vectors[copies] / 5
    items = pl.DataFrame({"item_id": ids, "embedding": vectors, "category": app.items["category"][0]})
    rows = [
        (user, item, 1_800_000_000 + 60 * minute, False)
        for user, earlier in enumerate(shown)
        for minute, item in enumerate([*earlier, "candidate"])
    ]
    frame = pl.DataFrame(rows, ["user_id", "item_id", "timestamp", "clicked"], orient="row")
    log = wearout.read_log(frame.with_columns(clicked=pl.col("item_id") == "candidate"), items=items)
    batch = Batch.of(log, log.clicked)
    return batch, np.argsort(log.source_row[log.clicked])


def test_fatigue_rises_with_near_duplicates_that_training_never_met(app, ranker):
    shown = [[f"copy{n}" if n < copies else f"other{n}" for n in range(4)] for copies in range(5)]
    batch, by_copies = new_items_after(shown, app)
    assert (np.diff(ranker.explain(batch)["fatigue"][by_copies]) > 0).all()


def test_it_learns_that_one_kind_of_item_wears_out_and_another_does_not():
    rng, slate = np.random.default_rng(0), np.repeat(np.arange(1500), 4)
    item = rng.random((1500, 30)).argsort(1)[:, :4].ravel()
    rows = pl.DataFrame({"user_id": slate % 150, "timestamp": START + 60 * slate, "item_id": item})
    rows = rows.with_columns(
        kind=np.where(item % 2, "song", "story"), repeat=pl.int_range(pl.len()).over("user_id", "item_id") > 0
    )
    chance = np.where(rows["repeat"], np.where(item % 2, 0.6, 0.05), 0.3)
    log = wearout.read_log(rows.with_columns(clicked=rng.random(len(item)) < chance), by=["kind"])
    # Without ids, only the segment tells a song from a story.
    settings = FrecPlusSettings(**SMALL | {"history_length": 40, "id_dropout": 1})
    scores = FrecPlus.fit(training(log), settings).score(Batch.of(log))
    means = rows[log.source_row].with_columns(score=scores).group_by("kind", "repeat").agg(pl.mean("score"))
    mean = {(kind, repeat): score for kind, repeat, score in means.rows()}
    assert mean["song", True] > mean["song", False] + 0.3
    assert mean["story", True] < mean["story", False] - 0.3


def test_refitting_keeps_the_inputs_and_goes_on_from_the_weights(app, ranker):
    refitted = ranker.refit(training(app.log))
    assert refitted.inputs == ranker.inputs
    assert [epoch.validation for epoch in refitted.epochs] == [None]


def test_recommend_finds_the_best_new_items_of_a_large_catalogue_by_their_embeddings(tmp_path):
    rng, ids = np.random.default_rng(0), np.arange(3000)
    # An item's embedding lies near that of its circle. Training meets only the first 60 items.
    vectors = rng.normal(size=(6, 16))[ids % 6] + rng.normal(size=(len(ids), 16)) / 2
    items, clicks = pl.DataFrame({"item_id": ids, "embedding": vectors}), tastes().drop("category")
    settings = SMALL | {"epochs": 4, "popularity_correction": False}
    wearout.train(clicks, "frec-plus", items=items, **settings).save(tmp_path / "model")
    model, history = wearout.load(tmp_path / "model"), clicks.filter(pl.col("user_id") < 6)
    retrieved, exact = (model.recommend(history, 20, items=items, exact=exact) for exact in (False, True))
    new = exact.filter(pl.col("item_id") >= 60)
    assert len(new) > 60
    assert len(new.join(retrieved, on=["user_id", "item_id"])) > 0.9 * len(new)


def test_embeddings_of_another_width_are_refused(app, ranker):
    items = app.items.with_columns(pl.col("embedding").cast(pl.List(pl.Float32)).list.head(8))
    with pytest.raises(wearout.InputError, match="embeddings of 32 numbers, and these have 8"):
        ranker.score(Batch.of(wearout.read_log(app.frame.head(50), items=items)))


def test_wide_embeddings_with_a_common_offset_keep_their_near_duplicates_apart_from_the_rest():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(60, 384))
    vectors[1] = vectors[0] + vectors[1] / 5
    log = wearout.read_log(tastes(), items=pl.DataFrame({"item_id": range(60), "embedding": vectors + 3}))
    side_inputs = SideInputs.fit(training(log), content=True, context=True)
    ids, keys = log.embeddings.items.names.cast(pl.Int64).to_numpy(), log.embeddings.keys
    content = side_inputs.content(log.embeddings, np.append(keys[ids.argsort()], 12345))
    cosines = content @ content[0]
    assert content.shape == (61, CONTENT_WIDTH)
    assert cosines[1] > 0.9 and cosines[2:].max() < 0.5
    assert not content[-1].any()


def test_auto_tries_it_on_clicks_alone_and_frec_too_if_a_setting_names_that():
    log = wearout.read_log(tastes(users=3))
    assert auto_candidates(log) == ("popular", "frec-plus")
    assert auto_candidates(log, {"frec.epochs": 1}) == ("popular", "frec", "frec-plus")


def test_the_papers_preset_gives_its_values_unless_others_are_set():
    assert FrecSettings(preset="paper").learning_rate == 1e-3 != FrecSettings().learning_rate
    settings = FrecPlusSettings(preset="paper", learning_rate=0.5)
    assert (settings.window, settings.learning_rate) == (40, 0.5)
