"""Over generated results of every verdict, no two statements conflict and no chart is empty or clipped."""

import math
import re
from dataclasses import asdict
from typing import NamedTuple

import pytest

from tests.report.generated import RandomResults
from wearout.diagnosis.results import DiagnosisResults, by_key
from wearout.evaluation.results import ComparisonResults
from wearout.report.blocks import Chart, Section, TableBlock
from wearout.report.chart_data import value_range
from wearout.report.page import report_sections
from wearout.report.questions.answers import Answers
from wearout.report.questions.decision import Decision
from wearout.report.questions.terminal import decision_text, findings_text

SUBJECTS = {
    "item": "repeats",
    "similar": "near-duplicates",
    "category": "the same category",
    "user": "volume",
}
# The ways in which a sentence, or a row of a table, takes a side on one subject.
CLAIMS = {
    "tire": (
        r"Users tire of {}",
        r"also tire of [^.]*{}",
        r"{} \| (Yes|In places) \|",
        r"Recovery from {}",
        r"lost to {}",
        r"(?m:^ *){}: (?!clicks by exposure)",
    ),
    "do not tire": (
        r"(do not|hardly) tire of {}",
        r"{} \| (No|Hardly) \|",
        r"(No part of the feed shows clear|little or no) fatigue with [^.]*{}",
    ),
    "cannot tell": (
        r"whether users tire of {}",
        r"{} \| (Unknown|Needs a test) \|",
        r"For [^.]*{}[^.]*, this log cannot tell",
    ),
}
IMPLIES_FATIGUE = (
    r"[Ll]ost (to|in)|eas(es|ing) volume|[Ww]orst|fastest:|Wearing out|hides some|due to fatigue"
    r"|[Ww]orsening|[Ii]mproving|wins back|fewer clicks than an? |Comparing like|counted as fatigue"
)
IMPLIES_NONE = r"No part of|Nothing here calls|Little or nothing|No fall|No rest needed|no sign of fatigue"
IMPLIES_AN_ANSWER = (
    r"No part of|Nothing here calls|Little or nothing|No fall|No rest|measurably|Wanted again|as it is"
)


class Report(NamedTuple):
    diagnosis: DiagnosisResults
    comparison: ComparisonResults | None
    sections: list[Section]
    text: str
    """Everything that the page and the terminal say, with a line for each sentence or row."""


def strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from strings(each)


def lines(block):
    if isinstance(block, TableBlock):
        return [block.title, block.note, *(" | ".join(row) for row in block.rows)]
    if isinstance(block, Chart):
        return [block.title, block.sentence, block.note, *block.captions.values()]
    return list(strings(asdict(block)))


@pytest.fixture(scope="module")
def reports():
    made = []
    for seed in range(400):
        results = RandomResults(seed)
        diagnosis, comparison = results.diagnosis(), results.comparison() if seed % 3 else None
        sections, answers = report_sections(diagnosis, comparison), Answers.of(diagnosis)
        said = [line for section in sections for block in section.blocks for line in lines(block)]
        printed = findings_text(answers), decision_text(Decision(answers, comparison))
        made.append(Report(diagnosis, comparison, sections, "\n".join([*said, *printed])))
    return made


def sides(report, key):
    """The sides that the report takes on whether users tire of a key."""
    subject = f"[{SUBJECTS[key][0]}{SUBJECTS[key][0].upper()}]{SUBJECTS[key][1:]}"
    return {
        side
        for side, patterns in CLAIMS.items()
        if any(re.search(pattern.format(subject), report.text) for pattern in patterns)
    }


def all_sides(report):
    return set().union(*(sides(report, key) for key in SUBJECTS))


def charts(reports):
    return [b for report in reports for each in report.sections for b in each.blocks if isinstance(b, Chart)]


def test_the_results_cover_every_verdict_answer_and_decision(reports):
    assert len({report.diagnosis.item_fatigue.verdict for report in reports}) == 5
    answers = [Answers.of(report.diagnosis) for report in reports]
    assert len({each.lead.answer for each in answers}) == 6 and len({each.lead.key for each in answers}) == 4
    titles = {Decision(each, report.comparison).title for each, report in zip(answers, reports, strict=True)}
    assert len({re.sub(r"\d rules?", "rules", title) for title in titles}) >= 13


def test_each_key_gets_one_answer_which_fits_its_verdicts(reports):
    for report in reports:
        results = report.diagnosis
        for key, fatigue in by_key(results).items() if results.item_fatigue.verdict else ():
            (side,) = sides(report, key)
            surfaces = results.segments.get("surface", {})
            local = [by_key(each)[key] for each in surfaces.values() if len(surfaces) > 1]
            # A fall of twice its own margin survives any correction for the number of segments.
            beyond_chance = any(
                each.verdict == "fatigue" and each.pooled.high**2 < each.pooled.value for each in local
            )
            if fatigue.verdict == "fatigue" or (fatigue.pooled and beyond_chance):
                assert side == "tire"
            assert side != "do not tire" or fatigue.verdict == "none"
            assert side != "cannot tell" or fatigue.verdict in ("confounded", "too little data")


def test_no_sentence_implies_another_answer(reports):
    for report in reports:
        taken = all_sides(report)
        assert not re.search(IMPLIES_NONE if "tire" in taken else IMPLIES_FATIGUE, report.text)
        if taken <= {"cannot tell"}:
            assert not re.search(IMPLIES_AN_ANSWER, report.text)
        assert not re.search(r"\b(nan|inf|None\b)", report.text)


def test_the_first_screen_takes_a_side_for_fatigue_if_any_section_does(reports):
    for report in reports:
        assert report.sections[0].blocks[0].title.startswith("Users tire") == ("tire" in all_sides(report))


def test_every_command_and_piece_of_advice_fits_the_results(reports):
    for report in reports:
        ranker = bool(report.comparison and report.comparison.beats_baseline)
        rules = bool(report.diagnosis.policy.rules)
        expected = f"wearout serve {'model' if ranker else 'upstream'}{' --policy policy.toml' * rules}"
        assert set(re.findall(r"(?m)^wearout serve.*", report.text)) == (
            {expected} if ranker or rules else set()
        )
        assert ("Keep production" in report.text) == (not ranker)
        assert ("could also lose" in report.text) == (
            rules and report.diagnosis.policy.expected_change.low < 0
        )
        assert not ("try a ranker" in report.text and Answers.of(report.diagnosis).only_volume_tires)
        assert not ("too little data to tell" in report.text and "larger log would not" in report.text)
        assert ("[[rule]]" in report.text) == rules
        assert not (rules and re.search("No rule|no rules|calls for a rule|a rule would help", report.text))


def test_no_chart_is_empty_or_clipped(reports):
    found = charts(reports)
    assert len(found) > 1000 and {chart.kind for chart in found} == {"lines", "dots"}
    for chart in found:
        assert len(set(chart.x)) == len(chart.x)
        for view in chart.views.values():
            low, high = value_range(chart, view)
            assert view and math.isfinite(high - low)
            assert chart.reference is None or low < chart.reference < high
            for series in view:
                solid = [mark for mark in series.marks if not mark.faint]
                assert len(solid) >= (2 if chart.kind == "lines" else 1)
                assert all(low < mark.y < high and mark.x in chart.x for mark in series.marks)
                assert all(low < mark.low <= mark.high < high for mark in solid if mark.low is not None)


def test_each_view_has_a_caption_of_its_own_and_raw_ones_say_so(reports):
    for chart in charts(reports):
        captions = {name: chart.captions.get(name, chart.sentence) for name in chart.views}
        if chart.raw:
            assert all(text.startswith(f"For {name.lower()}, the raw ") for name, text in captions.items())
        assert chart.sentence not in list(captions.values())[1:]
    appendices = [each for report in reports for each in report.sections if "raw" in each.title]
    assert all(each.folded for each in appendices)
    assert all(block.raw for each in appendices for block in each.blocks if isinstance(block, Chart))
