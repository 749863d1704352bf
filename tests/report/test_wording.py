import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wearout
from tests.diagnosis.feeds import planted, rows, tiring
from tests.report.generated import RandomResults
from wearout.diagnosis.fatigue.curves import PositionCurve, Recovery, Rest
from wearout.diagnosis.policy_search.results import PolicyAdvice, VolumeLimit
from wearout.diagnosis.raw.breakdowns import Breakdown, Line, Point
from wearout.diagnosis.results import DiagnosisResults, Fatigue, ItemFatigue, SegmentResults
from wearout.features import far, sweep
from wearout.features import far_plus as beyond
from wearout.metrics.intervals import Estimate
from wearout.report import trial
from wearout.report.blocks import TableBlock
from wearout.report.comparison import details, gain_charts
from wearout.report.glossary import feature_in_words
from wearout.report.page import report_sections
from wearout.report.questions.answers import Answers
from wearout.report.questions.decision import Decision
from wearout.report.questions.first_screen import headline
from wearout.report.questions.terminal import decision_text, findings_text
from wearout.report.questions.where import category_sentence, hints
from wearout.report.raw_charts import breakdown_chart
from wearout.report.wording import number, short, signed, with_interval
from wearout.simulation.pairing import Outcome


@pytest.fixture(scope="module")
def frame():
    return planted(tiring, users=200)


@pytest.fixture(scope="module")
def diagnosis(frame):
    return wearout.diagnose(frame)


def headline_with(diagnosis, **changes):
    """The headline for a log whose only key is the item."""
    fatigue = ItemFatigue(repeats=900, **changes)
    return headline(Answers.of(DiagnosisResults(diagnosis.log, fatigue, diagnosis.metrics, {})))


def test_a_small_but_clear_fall_is_not_denied(diagnosis):
    assert "hardly" in headline_with(diagnosis, verdict="none", pooled=Estimate(0.94, 0.92, 0.96)).title
    assert "do not tire" in headline_with(diagnosis, verdict="none", pooled=Estimate(1, 0.98, 1.02)).title


def test_late_repeats_that_do_badly_are_not_hidden_by_early_ones(diagnosis):
    curve = {"views": (0, 1, 8), "high": (1, 1.3, 0.7)}
    words = headline_with(diagnosis, verdict="none", pooled=Estimate(1, 0.98, 1.02), **curve)
    assert words.title == "Users tire of repeats in places." and "after 8 earlier impressions" in words.text


def with_volume_on_one_surface(diagnosis, rate, surfaces):
    """Results in which volume has the verdict `fatigue` on the surface '0', and nothing else does."""
    flat = {"verdict": "none", "pooled": Estimate(1, 0.95, 1.05)}

    def segment(volume):
        return SegmentResults(
            5000,
            300,
            position_bias=PositionCurve(),
            item_fatigue=Fatigue(**flat),
            category_fatigue=None,
            volume_fatigue=volume,
            group_fatigue={},
            clicks_lost_to_all=None,
        )

    segments = {str(n): segment(Fatigue(**flat)) for n in range(surfaces)}
    segments["0"] = segment(Fatigue(verdict="fatigue", pooled=rate))
    results = DiagnosisResults(diagnosis.log, ItemFatigue(**flat), diagnosis.metrics, {})
    return replace(results, volume_fatigue=Fatigue(**flat), segments={"surface": segments})


@pytest.mark.parametrize(
    ("rate", "surfaces", "tires"),
    [((0.81, 0.7, 0.94), 2, True), ((0.81, 0.7, 0.94), 12, False), ((0.7, 0.6, 0.82), 12, True)],
)
def test_one_segment_among_many_makes_the_headline_only_if_chance_cannot_explain_it(
    diagnosis, rate, surfaces, tires
):
    answers = Answers.of(with_volume_on_one_surface(diagnosis, Estimate(*rate), surfaces))
    assert (headline(answers).title == "Users tire of volume in places.") == tires
    assert any("may be chance" in hint and "surface '0'" in hint for hint in hints(answers)) != tires


def test_fatigue_with_volume_alone_calls_for_a_test_of_limits_on_that_surface_and_not_a_ranker(diagnosis):
    def limit(surface):
        rule = ("user", 1, "1d", {"surface": [surface]}, {}, "drop", "drop")
        return VolumeLimit(*rule, 0.3, -0.1, Estimate(-0.02, -0.03, -0.01), 40.0, {}, {}, 9000, 28.0)

    results = with_volume_on_one_surface(diagnosis, Estimate(0.7, 0.6, 0.82), 2)
    results = replace(results, policy=PolicyAdvice(volume_limits=(limit("0"), limit("1"))))
    decision = Decision(Answers.of(results))
    assert (decision.title, decision.command()) == ("Keep production, or test showing less.", "")
    sections = {section.title: str(section.blocks) for section in report_sections(results)}
    for title, surface, other in (("What do we do now?", 0, 1), ("Appendix: details", 1, 0)):
        assert f"surface is {surface}" in sections[title] and f"surface is {other}" not in sections[title]


@pytest.mark.parametrize(
    ("users", "rate", "hides", "advice"),
    [
        (400, 0.6, 0.1, "Launch 'new'."),
        (400, 0.6, 0.5, "Weigh the side effects before you launch 'new'."),
        (400, 0.2, 0.1, "Keep 'control'."),
        (400, 0.4, 0.1, "Clicks give no reason to leave 'control'."),
        (20, 0.4, 0.1, "Test on more users before you decide."),
    ],
)
def test_an_ab_test_says_what_to_do(users, rate, hides, advice):
    user, row = np.divmod(np.arange(users * 10), 10)
    # Both arms share these draws, so equal rates give equal results.
    clicks, hidden = np.random.default_rng(0).random((2, len(user)))
    arms = {"control": (0, 0.4, 0.1), "new": (users, rate, hides)}
    log = pd.concat(
        pd.DataFrame(
            {"user_id": user + first, "item_id": row, "timestamp": 1_700_000_000 + 60 * row, "arm": arm}
            | {"clicked": clicks < click_rate, "hide": hidden < hide_rate}
        )
        for arm, (first, click_rate, hide_rate) in arms.items()
    )
    assert wearout.abtest(log, outcomes=["hide"], effect=0.1).advice["next_step"].startswith(advice)


@pytest.mark.parametrize(("most", "decision"), [(0.001, "too rare to matter"), (0.03, "collect more data")])
def test_more_data_is_asked_for_only_if_repeats_could_cost_something(diagnosis, most, decision):
    item = ItemFatigue(verdict="too little data", repeats=900, pooled=Estimate(1, 0.87, 1.17))
    metrics = replace(diagnosis.metrics, clicks_lost=Estimate(0, -most, most))
    assert decision in Decision(Answers.of(DiagnosisResults(diagnosis.log, item, metrics, {}))).title


def test_a_doubt_that_more_users_would_not_remove_calls_for_an_experiment(diagnosis):
    item = ItemFatigue(verdict="too little data", repeat_clicks=500, pooled=Estimate(0.9, 0.6, 1.3))
    answers = Answers.of(DiagnosisResults(diagnosis.log, item, diagnosis.metrics, {}))
    assert "cannot tell" in headline(answers).title and "run an experiment" in Decision(answers).title


def test_a_confounded_fall_is_not_given_as_fatigue(diagnosis):
    pooled = Estimate(0.8, 0.7, 0.98)
    words = headline_with(diagnosis, verdict="confounded", pooled=pooled, pooled_without_taste=0.9)
    assert "cannot tell" in words.title and "70% to 98%" in words.text and "withdraws" in words.text


@pytest.mark.parametrize(("high", "words"), [(0.7, "No recovery"), (1.1, "Unclear")])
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


def test_rankers_are_set_against_production_in_clicks_and_their_names_explained(results):
    (chart,) = gain_charts(results)
    ((mark,),) = (series.marks for series in chart.views[""])
    assert (mark.x, mark.y) == (
        "ctr (by each item's click rate)",
        results.models["ctr"].expected_change.value,
    )
    assert "against the order that production showed" in chart.sentence and chart.reference == 0

    blocks = list(details(replace(results, chosen="ctr", importance={"views_in_30": 0.75, "ctr": 0.25})))
    table, text = next(block for block in blocks if isinstance(block, TableBlock)), str(blocks)
    assert table.rows[table.marked][0] == "ctr" and "'Debiased RR': " in text and "far-plus" not in text
    assert "Impressions of the item within 30 minutes matters most, with 75%" in text


def test_the_categories_that_tire_fastest_are_named():
    feed = planted(lambda views, item: np.where(item % 7 == 3, 0.3, 0.9) ** views, users=2000)
    answers = Answers.of(wearout.diagnose(feed))
    assert category_sentence(answers) == "The categories whose repeats wear out fastest: '3'."


def test_raw_lines_are_compared_at_one_point():
    def line(name, *rates):
        points = (Point(str(x), Estimate(rate, rate, rate), 99, 99, False) for x, rate in enumerate(rates))
        return Line(name, "all", tuple(points))

    lines = line("long", 0.1, 0.09, 0.08, 0.01), line("short", 0.1, 0.05)
    raw = Breakdown("", "", "", "", "", "after {} views", x=("0", "1", "2", "3"), lines=lines)
    assert breakdown_chart(raw).sentence.endswith("5.0% for 'short' and 9.0% for 'long', after 1 view.")


@pytest.mark.parametrize("folder", ["my out; $(date)", "-out", "it's"])
def test_a_folders_name_stays_one_argument_of_the_command(folder):
    results = RandomResults(0)
    decision = Decision(Answers.of(results.diagnosis(rules=1)), results.comparison(Estimate(0.1, 0.05, 0.2)))
    _, _, model, _, policy = shlex.split(decision.command(Path(folder)))
    assert (Path(model), Path(policy)) == (Path(folder, "model"), Path(folder, "policy.toml"))
    assert not model.startswith("-")


def test_names_cannot_steer_the_terminal():
    answers = Answers.of(RandomResults(1, "a\x1b[2J\nb", centre=0.7, spread=0.03).diagnosis(rules=1))
    printed = findings_text(answers) + decision_text(Decision(answers))
    assert "a [2J b" in printed and "\x1b" not in printed


def test_a_trial_says_which_figure_to_believe_and_whether_it_is_large_enough():
    def arms(change):
        return {"old": Outcome({}, {}), "new": Outcome({}, {"expected_clicks": change})}

    for change in (Estimate(0.05, 0.02, 0.08), Estimate(0, -0.004, 0.004)):
        assert trial.size_verdict(arms(change)).title == "The trial is large enough."
    for change in (Estimate(0.02, -0.03, 0.07), None):
        assert trial.size_verdict(arms(change)).title == "The trial is too small to judge 'new'."
    page = wearout.trial({"best": "oracle"}, 1, rows=2000).html()
    assert page.count("Which figure to believe") == page.count('class="headline') == 1


def test_the_ends_of_an_interval_get_the_digits_that_tell_them_apart():
    assert with_interval(Estimate(0.007, 0.0067, 0.0074)) == "0.70% (0.67% to 0.74%)"
    assert with_interval(Estimate(0.2, 0.1, 0.3), signed) == "+20% (+10% to +30%)"
    assert with_interval(Estimate(99.97, 99.97, 99.97), number) == "100 (100 to 100)"


def test_long_names_that_differ_at_the_end_stay_apart():
    assert short("https://example.com/" * 9 + "1") != short("https://example.com/" * 9 + "2")


def test_a_rise_is_not_given_as_the_speed_of_a_fall():
    page = wearout.diagnose(planted(lambda views, item: 1 + (views > 0), users=600)).html()
    assert "How fast interest falls</dt><dd><strong>No fall</strong>" in page
    assert "What it costs</dt><dd><strong>Little or nothing</strong>" in page


def test_a_log_too_small_for_any_chart_says_so_and_claims_nothing():
    page = wearout.diagnose(rows(("u", "a", 0, 1), ("u", "a", 5, 0), ("u", "b", 5, 0))).html()
    assert "too few rows or users" in page and "needs an 'age' column" in page.replace("&#39;", "'")
    assert "<figure" not in page and "measurably" not in page and len(page) < 60_000


def test_a_curve_goes_into_a_table(diagnosis):
    table = pd.DataFrame(diagnosis.item_fatigue.columns())
    assert table.set_index("views")["adjusted"][1] == diagnosis.item_fatigue.adjusted[1]
