from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from tests.evaluation.logs_and_rankers import clicks, feed, fits  # noqa: F401
from wearout.api.compare import compare
from wearout.api.study import study
from wearout.errors import InputError
from wearout.evaluation.compare import Comparison
from wearout.evaluation.papers.proxy import ProxySlates
from wearout.evaluation.protocol import Protocol
from wearout.io.read import read_log

pytestmark = pytest.mark.usefixtures("fits")


def plain_lists(log, scores):
    """Each test list's user, m and reciprocal rank, straight from equation 14."""
    category = dict(log.select("item_id", "category").iter_rows())
    when = "click_time" if "click_time" in log.columns else "timestamp"
    past = log.drop_nulls(when).select("user_id", "category", when).rows_by_key("user_id")
    for rows in scores.partition_by("user_id", "impression_id"):
        user, now, clicked = rows["user_id"][0], rows["timestamp"][0], rows["clicked"].to_numpy() == 1
        recent = [kind for kind, time in past.get(user, []) if now - timedelta(hours=3) <= time < now]
        counts = np.array([recent.count(category[item]) for item in rows["item_id"]])
        if clicked.any() and not clicked.all():
            m = np.mean([(counts[~clicked] - own).sum() for own in counts[clicked]])
            score = rows["noisy"].to_numpy()
            yield user, m, 1 / (1 + (score > score[clicked].max()).sum())


@pytest.mark.parametrize("make", [feed, clicks])
def test_accuracy_by_m_matches_equation_14(make):
    compared = compare(make(), "noisy")
    _, m, reciprocal = map(np.array, zip(*plain_lists(make(), compared.scores()), strict=True))
    ours = ProxySlates.of(Comparison(read_log(make()), Protocol(), 0)).proxy()
    np.testing.assert_allclose(np.sort(ours[~np.isnan(ours)]), np.sort(m), atol=1e-9)
    found = study("proxy", make(), "popular,noisy").results
    points = dict(zip(found.figures[0].x, found.figures[0].series["noisy"], strict=True))
    for name, low, high in (("-9 to -1", -9, -1), ("0", 0, 0), ("1 to 4", 1, 4)):
        among = (low <= m.round()) & (m.round() <= high)
        assert points[name].value == pytest.approx(reciprocal[among].mean())
    assert sum(int(row[1]) for row in found.tables[0].rows[:-1]) == len(m)
    assert f"noisy {reciprocal[m.round() > 0].mean():.3f}" in found.conclusion


def test_slates_of_one_are_filled_with_sampled_items_and_the_study_says_so():
    found = study("proxy", feed(list_length=1, session_visits=3, rows=3000), "ctr,noisy").results
    assert any("Slates hold one item" in note for note in found.notes) and len(found.figures[0].x) > 2
    assert "9 items" in found.tables[0].note


@pytest.mark.parametrize("make", [feed, clicks])
def test_the_case_is_the_slate_with_the_highest_m_of_anyone_or_of_the_user_named(make):
    lists = list(plain_lists(make(), compare(make(), "noisy").scores()))
    for user in (None, lists[0][0]):
        found = study("case", make(), "popular,noisy", user=user).results
        highest = max(m for owner, m, _ in lists if user in (None, owner))
        assert f"highest m ({highest:.0f})" in found.notes[0]


def test_a_case_shows_the_ranks_and_only_clicks_from_before_the_slate():
    noon = datetime(2024, 1, 1, 12)
    rows = [
        ("u", item, "sport", noon - timedelta(minutes=ago), 1)
        for item, ago in (("a", 600), ("a", 30), ("b", 5))
    ]
    rows += [("u", "c", "trips", row[3], 0) for row in rows]
    rows += [("u", "a", "sport", noon, 0), ("u", "b", "sport", noon, 0), ("u", "c", "trips", noon, 1)]
    log = pl.DataFrame(rows, ["user_id", "item_id", "category", "timestamp", "clicked"], orient="row")
    found = study("case", log, "popular,ctr", fractions=(2, 0, 1)).results
    ranking, history = found.tables
    assert [row[:5] for row in ranking.rows] == [
        ("a", "sport", "2", "", "1"),
        ("b", "sport", "2", "", "2"),
        ("c", "trips", "0", "clicked", "3"),
    ]
    assert history.rows == (
        ("b", "sport", "5 minutes"),
        ("a", "sport", "30 minutes"),
        ("a", "sport", "10 hours"),
    )
    assert "2 clicks in sport" in found.conclusion


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: feed().drop("category"), {}, "--column category="),
        (clicks, {"catalogue": True}, "leave out --catalogue"),
        (feed, {"user": "nobody"}, "'nobody' has no test slate"),
    ],
)
def test_a_case_that_cannot_be_shown_is_refused_before_any_fit(make, options, words, fits):  # noqa: F811
    with pytest.raises(InputError, match=words):
        study("case", make(), "noisy", **options)
    assert not fits
