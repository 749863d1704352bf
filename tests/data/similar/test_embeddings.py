import sys

import numpy as np
import polars as pl
import pytest

import wearout
from wearout.data.similar import neighbours
from wearout.data.similar.embeddings import Embeddings, components, unit_vectors


def catalogue(stories, copies, width, noise, topics=10, topic_weight=0.7, offset=0.0, seed=0):
    """Unit vectors of stories within topics, and each one's story. `copies` gives each story's items."""
    random = np.random.default_rng(seed)

    def directions(count):
        return unit_vectors(random.normal(size=(count, width)).astype(np.float32))

    centres = topic_weight * directions(topics)[random.integers(topics, size=stories)] + directions(stories)
    story = np.repeat(np.arange(stories), random.choice(copies, stories))
    return unit_vectors(centres[story] + noise * directions(len(story)) + offset * directions(1)), story


def clusters_of(vectors, threshold=None):
    ids = pl.Series(np.arange(len(vectors))).cast(pl.String)
    found = Embeddings.of(ids, vectors, threshold)
    return found, found.cluster[found.items.names.cast(pl.Int64).to_numpy().argsort()]


def agreement(cluster, story):
    """The share of items whose cluster is exactly their story."""
    table = pl.DataFrame({"cluster": cluster, "story": story})
    both = pl.len().over("cluster", "story")
    return table.select(((both == pl.len().over("cluster")) & (both == pl.len().over("story"))).mean()).item()


@pytest.mark.parametrize(
    "settings",
    [
        {"stories": 600, "copies": [1, 1, 1, 2, 3], "width": 32, "noise": 0.25},
        {"stories": 60, "copies": [1, 2], "width": 16, "noise": 0.15},
        {"stories": 300, "copies": [3, 5, 8], "width": 64, "noise": 0.45},
        {"stories": 60, "copies": [15, 25], "width": 64, "noise": 0.2},
        {"stories": 500, "copies": [1] * 99 + [150], "width": 48, "noise": 0.3},
        {"stories": 500, "copies": [1, 2], "width": 128, "noise": 0.3, "offset": 2.5},
        {"stories": 400, "copies": [1, 2], "width": 8, "noise": 0.02},
    ],
)
def test_the_chosen_threshold_finds_the_stories(settings):
    vectors, story = catalogue(**settings)
    assert agreement(clusters_of(vectors)[1], story) > 0.98


@pytest.mark.parametrize("width", [4, 8, 32, 256])
@pytest.mark.parametrize("topic_weight", [0, 0.7, 1.5])
def test_no_duplicates_are_found_where_there_are_none(width, topic_weight):
    vectors, _ = catalogue(600, [1], width, 0, topics=20, topic_weight=topic_weight)
    found, _ = clusters_of(vectors)
    assert not found.grouped_items and not found.examples and found.nearest_misses


def test_the_simulated_reposts_are_the_key_similar():
    feed = wearout.simulate(scenario="app", rows=20_000, seed=3)
    log, found = feed.log, feed.log.embeddings
    truth = feed.frame["true_story"].to_numpy()[log.source_row]
    assert agreement(log.groups["similar"].codes, truth) > 0.98
    similarities = [pair.similarity for pair in (*found.examples, *found.nearest_misses)]
    assert similarities == sorted(similarities, reverse=True)
    assert found.examples[-1].similarity >= found.threshold > found.nearest_misses[0].similarity


def test_the_index_finds_what_comparing_every_pair_does(monkeypatch):
    vectors, _ = catalogue(700, [1, 2, 4], 24, 0.2)
    exact = neighbours.all_neighbours(vectors, 10)
    monkeypatch.setattr(neighbours, "EXACT_ITEMS", 100)
    first = neighbours.all_neighbours(vectors, 10)
    monkeypatch.setattr(neighbours, "cores", lambda: 1)
    np.testing.assert_array_equal(neighbours.all_neighbours(vectors, 10).rows, first.rows)
    assert "faiss" not in sys.modules  # Its OpenMP runtime must stay out of this process.
    close = exact.similarity > 0.9
    np.testing.assert_array_equal(first.rows[close], exact.rows[close])


def test_a_given_threshold_links_every_pair_that_reaches_it_in_any_order():
    vectors, _ = catalogue(100, [1, 3], 8, 0.3)
    found, cluster = clusters_of(vectors, 0.93)
    assert agreement(cluster, components(len(vectors), *np.nonzero(vectors @ vectors.T >= 0.93))) == 1
    order = np.random.default_rng(0).permutation(len(vectors))
    assert Embeddings.of(pl.Series(order).cast(pl.String), vectors[order], 0.93) is found


@pytest.mark.parametrize("copies", [1, 2, 500])
def test_equal_vectors_are_one_cluster(copies):
    found, cluster = clusters_of(unit_vectors(np.ones((copies, 3), np.float32)))
    assert len(set(cluster)) == 1 and found.clusters == (copies > 1) == bool(found.examples)
