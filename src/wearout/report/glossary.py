"""Plain-English descriptions of features, rankers and metrics, for the report."""

import re
from collections.abc import Iterable

from wearout.data.schema import SIMILAR
from wearout.evaluation.results import metric_title
from wearout.report.wording import capitalized, period, short

_NAMED = {
    "ctr": "Item's click rate",
    "item_views": "Item's impressions to all users",
    "item_age": "Item's age",
    "item_topic_category": "Item's category",
    "user_category": "Light, medium or heavy user",
    "gender": "User's gender",
    "age": "User's age",
    "base_score": "Your own score (base_score)",
    "embedding_clicked": "Likeness to the items that the user clicked",
    "embedding_shown": "Likeness to the items that the user was shown",
    "effect:level": "Usual click rate of the surface, segments and groups",
}
_OWNERS = {"": "the item", "cat_": "the category", "user_": "anything"}
_OWNED = re.compile(r"(cat_|user_|group:(.*):|)(.*)", re.DOTALL)
_OUTCOME = re.compile(r"(cat_|user_|group:(.*):|)outcome:(.*)", re.DOTALL)
# In these patterns, {of} becomes "on the item" for clicks and "of the item" for impressions, and so on.
_MEASURES = {
    r"(?P<kind>view|click)s_before": "Earlier {kind}s {of}",
    r"time_since_(?P<which>last|first)_(?P<kind>view|click)": "Time since the {which} {kind} {of}",
    r"(?P<which>last|first)_(?P<kind>view|click)_position": "Position at the {which} {kind}",
    r"avg_(?P<kind>view|click)_position": "Mean position of earlier {kind}s",
    r"(?P<kind>view|click)s_in_(?P<period>\d+)": "{kind}s {of} within {period}",
    r"(?P<kind>view|click)s_decayed_(?P<period>\d+)": "Recent {kind}s {of} (half-life {period})",
    r"views_since_click": "Impressions {of} since a click",
    r"session_views": "Impressions {of} in this visit",
    r"affinity": "User's taste for {owner}",
}

_RANKERS = {
    "logged": "the order that was shown",
    "upstream": "your own base_score",
    "popular": "the most clicked first",
    "ctr": "by each item's click rate",
    "cap": "click rate with a frequency cap",
    "discount": "click rate, lowered for each earlier impression",
    "ctr-context": "trees that know nothing of fatigue",
    "far": "trees on FAR's fatigue features",
    "far-plus": "trees on fatigue, taste and recent click rates",
    "fusion": "far-plus, with FRec's score as a feature",
    "frec": "FRec's fatigue-aware network",
    "frec-plus": "FRec with time, repeat counts and item content",
}
_METRICS = {
    "mrr": "1 if a slate's first click is ranked top, 1/2 if second, and so on",
    "debiased_rr": "the same over all clicks, weighted to undo the pull of the slots they were shown in",
    "map": "the share of clicked items among those ranked down to each click",
    "ndcg@4": "how near the top four the clicks are, against the best order",
    "hr@4": "the share of slates with a click in the top four",
    "auc": "how often a clicked row outscores an ignored one",
    "item_auc": "how often an item that was sent alone and clicked outscores one that the user ignored, "
    "when both are scored at the same moment",
    "gauc": "AUC within each user",
    "list_auc": "AUC within each slate",
    "log_loss": "the error of the predicted chances, where lower is better",
}


def feature_in_words(name: str) -> str:
    """Describe a feature. An unknown name is returned unchanged."""
    if name in _NAMED:
        return _NAMED[name]
    if name.startswith("feature:"):
        return f"Your column '{short(name.removeprefix('feature:'))}'"
    if name.startswith("effect:"):
        term = feature_in_words(name.removeprefix("effect:").removeprefix("second:"))
        return (
            f"{term}: its weight by segment and group{' (second curve)' * name.startswith('effect:second:')}"
        )
    if outcome := _OUTCOME.fullmatch(name):
        prefix, group, event = outcome.groups()
        return f"Earlier '{short(event)}' on {_owner(prefix, group)}"
    if rate := re.fullmatch(r"(item|user)_rate(?:_(\d+))?", name):
        when = f"recent click rate (half-life {_span(rate[2])})" if rate[2] else "long-run click rate"
        return f"{rate[1].capitalize()}'s {when}"
    prefix, group, measure = next(_OWNED.finditer(name)).groups()
    owner = _owner(prefix, group)
    if measure.startswith("other_"):
        measure, owner = measure.removeprefix("other_"), f"other items of {owner}"
    for pattern, words in _MEASURES.items():
        if found := re.fullmatch(pattern, measure):
            parts = {key: _span(text) if key == "period" else text for key, text in found.groupdict().items()}
            if parts.get("kind") == "view":
                parts["kind"] = "impression"
            of = f"{'on' if parts.get('kind') == 'click' else 'of'} {owner}"
            text = words.format(**parts, owner=owner, of=of)
            return capitalized(text)
    return short(name)


def rankers_in_words(names: Iterable[str]) -> dict[str, str]:
    return {name: _RANKERS[name] for name in names if name in _RANKERS}


def metrics_in_words(names: Iterable[str]) -> dict[str, str]:
    given = set(names)
    return {metric_title(name): words for name, words in _METRICS.items() if name in given}


def _owner(prefix: str, group: str) -> str:
    """What a feature with this prefix counts the exposure to."""
    return _OWNERS.get(prefix) or ("the same story" if group == SIMILAR else f"the same {short(group)}")


def _span(minutes: str) -> str:
    """A number of minutes in words. From three days on, it is rounded to whole days."""
    return period(int(minutes) if int(minutes) < 4320 else round(int(minutes) / 1440) * 1440)
