"""The report's answers as lines of plain text, for the terminal."""

from collections.abc import Iterable, Iterator

from wearout.evaluation.papers.typeset import one_line
from wearout.evaluation.production.wording import surface_in_words
from wearout.evaluation.results import ComparisonResults
from wearout.report.questions.answers import Answers
from wearout.report.questions.cost import cost_stat
from wearout.report.questions.decision import RANKER, Decision
from wearout.report.questions.first_screen import headline, warnings
from wearout.report.questions.where import about, hints, names, place_sentences
from wearout.report.questions.whether import trend_in_words
from wearout.report.wording import change, short, with_interval

_MOST_SURFACES = 5


def findings_text(answers: Answers) -> str:
    """The verdict, a line for each key that tires users, the cost and any warnings."""
    return _as_text(_finding_lines(answers))


def decision_text(decision: Decision) -> str:
    """What to do, and what the ranker and the rules gain over production."""
    return _as_text(_decision_lines(decision))


def _as_text(lines: Iterable[str]) -> str:
    """Names from the log can neither break a line nor steer the terminal."""
    return "\n".join(map(one_line, lines))


def _finding_lines(answers: Answers) -> Iterator[str]:
    words = headline(answers)
    yield f"{words.title} {words.text}"
    for finding in answers.tiring:
        sentences = list(place_sentences(finding))
        if trend := trend_in_words(finding):
            sentences.append(f"It is {trend}.")
        if worn := next((each for each in finding.standouts if each.worn), None):
            sentences.append(f"Wearing out fastest, by {short(worn.column)}: {names(worn.worn)}.")
        # The headline has the leading key's rate.
        if finding.answer == "yes" and finding is not answers.lead:
            sentences.insert(0, f"{with_interval(finding.fatigue.pooled, change)} in click rate.")
        if sentences:
            yield f"  {about(finding, sentences)}"
    yield from (f"  {hint}" for hint in hints(answers))
    if answers.lead.answer == "yes" and answers.results.clicks_lost_to_all:
        cost = cost_stat(answers)
        yield f"About {cost.value} {cost.detail}"
    yield from warnings(answers)


def _decision_lines(decision: Decision) -> Iterator[str]:
    yield decision.title
    for label, text in decision.points.items():
        yield f"  {label}: {text}"
        if label == RANKER and decision.comparison and decision.uses_ranker:
            yield from (f"    {line}" for line in _ranker_details(decision.comparison))


def _ranker_details(found: ComparisonResults) -> Iterator[str]:
    """The gain on each surface, and what the forecast covers."""
    if len(found.surfaces) > 1:
        for name, surface in list(found.surfaces.items())[:_MOST_SURFACES]:
            yield f"{short(name)}: {surface_in_words(surface)}"
    yield found.covers
