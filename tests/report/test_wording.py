from dataclasses import replace

import pandas as pd
import pytest

import wearout
from tests.diagnosis.feeds import planted, rows, tiring
from wearout.diagnosis.fatigue.curves import Recovery, Rest
from wearout.features import far, sweep
from wearout.features import far_plus as beyond
from wearout.metrics.intervals import Estimate
from wearout.report.blocks import Chart, TableBlock
from wearout.report.comparison import rankers
from wearout.report.glossary import feature_in_words
from wearout.report.summary import headline
from wearout.report.wording import number, short, signed, with_interval


@pytest.fixture(scope="module")
def frame():
    return planted(tiring, users=200)


@pytest.fixture(scope="module")
def diagnosis(frame):
    return wearout.diagnose(frame)


def headline_with(diagnosis, **changes):
    fatigue = replace(diagnosis.item_fatigue, views=(), high=(), **changes)
    return headline(replace(diagnosis, item_fatigue=fatigue))


def test_a_small_but_clear_fall_is_not_denied(diagnosis):
    assert "slightly" in headline_with(diagnosis, verdict="none", pooled=Estimate(0.94, 0.92, 0.96)).title
    assert "do not tire" in headline_with(diagnosis, verdict="none", pooled=Estimate(1, 0.98, 1.02)).title


@pytest.mark.parametrize(
    ("rate", "words"), [(0.9, "10%; the truth may be smaller"), (1, "explain all of it")]
)
def test_a_confounded_range_is_not_given_as_proven_fatigue(diagnosis, rate, words):
    assert words in headline_with(diagnosis, verdict="confounded", pooled_without_taste=rate).text


@pytest.mark.parametrize(("high", "words"), [(0.7, "No return"), (1.1, "Unclear")])
def test_too_few_long_rests_do_not_read_as_no_recovery(diagnosis, high, words):
    rest = Rest("over 3 days", 4320, Estimate(0.6, 0.5, high), 100, 10)
    fatigue = replace(diagnosis.item_fatigue, verdict="fatigue", recovery=Recovery((rest,), rest))
    assert f"<strong>{words}</strong>" in replace(diagnosis, item_fatigue=fatigue).html()


def test_position_bias_has_sample_sizes(diagnosis):
    chart = diagnosis.html().split("<h3>Position bias alone")[1].split("</figure>")[0]
    assert f"{diagnosis.log.impressions:,} rows, 200 users" in chart


def test_every_feature_has_words_of_its_own():
    prefixes = ("cat_", "user_", "group:a:b:")
    wider = [prefix + name for prefix in prefixes for name in (*sweep.columns(fading=True), "affinity")]
    wider += [prefix + name for prefix in prefixes for name in (*beyond.OF_OTHER_ITEMS, "outcome:hide")]
    wider += ["embedding_clicked", "effect:level", "effect:clicks_before", "effect:second:clicks_before"]
    rates = (*beyond.ITEM_RATES, *beyond.USER_RATES, "item_views", "feature:price")
    names = {*far.FEATURES, *sweep.FADING, *wider, *rates}
    words = {feature_in_words(name) for name in names}
    assert len(words) == len(names) and not any("_" in each for each in words)
    assert feature_in_words("group:author:clicks_decayed_120") == (
        "Recent clicks on the same author (half-life 2 hours)"
    )


@pytest.fixture(scope="module")
def results(frame):
    return wearout.compare(frame, ["ctr", "logged"]).results


def test_the_rankers_section_explains_its_names(results):
    models = {k: replace(m, metrics=m.metrics | {"debiased_rr": 0.3}) for k, m in results.models.items()}
    importance = {"views_in_30": 0.75, "ctr": 0.25}
    section = rankers(replace(results, models=models, chosen="ctr", importance=importance))
    text = str(section)
    table = next(block for block in section.blocks if isinstance(block, TableBlock))
    assert table.rows[table.marked][0] == "ctr" and "'ctr' was chosen on the validation rows" in text
    assert (
        "Views of the item within 30 minutes matters most, with 75%" in text and "Share of gain" not in text
    )
    assert "'Debiased RR': " in text and "by each item's click rate" in text and "far-plus" not in text
    chart = next(block for block in section.blocks if isinstance(block, Chart))
    assert [series.name for series in chart.views[""]] == ["MRR", "Debiased RR"]


def test_the_ends_of_an_interval_get_the_digits_that_tell_them_apart():
    assert with_interval(Estimate(0.007, 0.0067, 0.0074)) == "0.70% (0.67% to 0.74%)"
    assert with_interval(Estimate(0.2, 0.1, 0.3), signed) == "+20% (+10% to +30%)"
    assert with_interval(Estimate(99.97, 99.97, 99.97), number) == "100 (100 to 100)"


def test_long_names_that_differ_at_the_end_stay_apart():
    assert short("https://example.com/" * 9 + "1") != short("https://example.com/" * 9 + "2")


def test_a_rise_is_not_given_as_the_speed_of_a_fall():
    page = wearout.diagnose(planted(lambda views, item: 1 + (views > 0), users=600)).html()
    assert "How fast interest falls</dt><dd><strong>No fall</strong>" in page
    assert "What that costs</dt><dd><strong>No loss</strong>" in page


def test_a_log_too_small_for_any_chart_says_so_and_claims_nothing():
    page = wearout.diagnose(rows(("u", "a", 0, 1), ("u", "a", 5, 0), ("u", "b", 5, 0))).html()
    assert "too few rows or users" in page and "needs an 'age' column" in page.replace("&#39;", "'")
    assert "<figure" not in page and "measurably" not in page and len(page) < 50_000


def test_a_curve_goes_into_a_table(diagnosis):
    table = pd.DataFrame(diagnosis.item_fatigue.columns())
    assert table.set_index("views")["adjusted"][1] == diagnosis.item_fatigue.adjusted[1]
