"""The simulated items, drawn from the seed, and which of them are live at each time."""

import numpy as np

from wearout.data.log import DAY, HOUR
from wearout.simulation.model.population import log_factors, unit_vectors
from wearout.simulation.model.records import ITEM, MAX_TAGS, NONE, STOCK, TASTE_DIMENSIONS
from wearout.simulation.settings import FeedSettings

MAX_STOCK_ENTRIES = 4_000_000
"""The live items change hourly, or less often where a large catalogue would pass this many entries."""
QUALITY_SPREAD, POPULARITY_ERROR = 0.25, 0.2
FRESH_HALF_LIFE, STALE_APPEAL = DAY, 0.4
EMBEDDING_WIDTH = 32

_ITEMS, _LATER_ITEMS, _AUTHORS, _TOPIC_VECTORS, _STORY_VECTORS, _REWORDING = range(1, 7)
_OF_STORY = ("category", "tags", "vector", "is_music")
"""What a repost shares with its original."""


def draw_catalogue(settings: FeedSettings, more_days: float = 0) -> tuple[np.ndarray, np.ndarray, int]:
    """`ITEM` records in order of publication, `STOCK` records by period and popularity, and the period.

    With `more_days`, the feed's own items stay as they are, and new ones follow them.
    """
    live, turnover, days = settings.catalogue, settings.new_items_per_day, settings.days + more_days
    own, count = (live + int(turnover * span) for span in (settings.days, days))
    draws = _draw_items(settings, _ITEMS, 0, own), _draw_items(settings, _LATER_ITEMS, own, count - own)
    items, quality, popularity_error = (
        np.concatenate(parts, dtype=parts[0].dtype) for parts in zip(*draws, strict=True)
    )
    for name in _OF_STORY:
        items[name] = items[name][items["story"]]
    quality = quality[items["story"]]
    items["has_tiring_author"] = np.isin(items["author"], tiring_authors(settings))
    _assign_memory_slots(settings, items)

    hours = int(np.ceil(days * 24))
    period = HOUR * (int(np.ceil(hours * live / MAX_STOCK_ENTRIES)) if turnover else hours)
    starts = np.arange(0, hours * HOUR, period)[:, None]
    numbers = np.searchsorted(items["published"], starts, "right") - live + np.arange(live)
    appeal = quality[numbers]
    if turnover:
        freshness = np.exp2((items["published"][numbers] - starts) / FRESH_HALF_LIFE)
        appeal += np.log(STALE_APPEAL + (1 - STALE_APPEAL) * freshness)
    stock = np.zeros(numbers.shape, STOCK)
    stock["item"], stock["appeal"], stock["popularity"] = numbers, appeal, appeal + popularity_error[numbers]
    order = np.argsort(-stock["popularity"], axis=1, kind="stable")
    return items, np.take_along_axis(stock, order, axis=1), period


def tiring_authors(settings: FeedSettings) -> np.ndarray:
    """The numbers of the authors whom users tire of."""
    return np.random.default_rng([settings.seed, _AUTHORS]).permutation(settings.authors)[
        : settings.tiring_authors
    ]


def embeddings(settings: FeedSettings, items: np.ndarray) -> np.ndarray:
    """A unit vector for each item, as a text model might give.

    It mixes the category, the tags, the hidden taste vector and the story. A repost differs from its
    original only by `embedding_noise`.
    """
    streams = (
        np.random.default_rng([settings.seed, stream]) for stream in range(_TOPIC_VECTORS, _REWORDING + 1)
    )
    topics, stories, rewording = streams
    categories = unit_vectors(topics, settings.categories, EMBEDDING_WIDTH)
    tags = unit_vectors(topics, settings.tags, EMBEDDING_WIDTH)
    vectors = 0.6 * categories[items["category"]]
    vectors += 0.3 * (tags[items["tags"]] * (items["tags"] != NONE)[..., None]).sum(axis=1)
    vectors[:, :TASTE_DIMENSIONS] += 0.5 * items["vector"]
    vectors += 0.8 * unit_vectors(stories, len(items), EMBEDDING_WIDTH)[items["story"]]
    vectors += settings.embedding_noise * unit_vectors(rewording, len(items), EMBEDDING_WIDTH)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def strata(settings: FeedSettings) -> np.ndarray:
    """Edges that cut the live items, most popular first, into one stratum for each candidate.

    Strata widen towards the unpopular end, so popular items are always candidates and the rest now and then.
    Under random exposure they are equal.
    """
    live = settings.catalogue
    count = min(settings.candidates, live)
    widening = np.linspace(0, 1, count + 1) ** (1 if settings.ranker == "random" else 5)
    return np.arange(count + 1) + np.rint(widening * (live - count)).astype(np.int64)


def memory_size(settings: FeedSettings) -> int:
    """How many `EXPOSURE` records a user has."""
    return sum(_slot_counts(settings))


def _slot_counts(settings: FeedSettings) -> list[int]:
    """The memory slots for items, categories, authors, stories and tags. Only an app needs the last three."""
    for_app = [settings.authors, 2 * settings.catalogue, settings.tags] if settings.is_app else [0, 0, 0]
    return [settings.catalogue, settings.categories, *for_app]


def _assign_memory_slots(settings: FeedSettings, items: np.ndarray) -> None:
    """Live items have consecutive numbers, so a new item takes the slot of the one that it retires.

    A repost follows its original by under half a catalogue, so stories share slots in the same way.
    """
    categories, authors, stories, tags, _ = np.cumsum(_slot_counts(settings))
    items["slot"] = np.arange(len(items)) % settings.catalogue
    items["category_slot"] = categories + items["category"]
    items["story_slot"] = NONE
    if settings.is_app:
        items["author_slot"] = authors + items["author"]
        items["story_slot"] = stories + items["story"] % (2 * settings.catalogue)
        items["tag_slots"] = tags + items["tags"]


def _draw_items(settings: FeedSettings, stream: int, first: int, count: int) -> tuple[np.ndarray, ...]:
    """`ITEM` records from number `first` on, the logs of their quality, and the feed's errors about that."""
    random = np.random.default_rng([settings.seed, stream])
    items = np.zeros(count, ITEM)
    items["category"] = random.choice(settings.categories, count, p=_long_tail(settings.categories))
    items["author"] = random.integers(settings.authors, size=count)
    items["vector"] = unit_vectors(random, count, TASTE_DIMENSIONS)
    quality = log_factors(random, QUALITY_SPREAD, count)
    popularity_error = log_factors(random, POPULARITY_ERROR, count)
    if turnover := settings.new_items_per_day:
        turn = first + np.arange(count) - settings.catalogue + random.random(count)
        seconds = np.floor(np.maximum(turn / turnover, -3650) * 86_400).astype(np.int64)
        items["published"] = seconds * 1_000_000
    else:
        items["published"] = -DAY
    items["story"], items["tags"] = first + np.arange(count), NONE
    if settings.is_app and count:
        items["story"] = first + _draw_stories(settings, random, count)
        items["tags"] = _draw_tags(settings, random, count)
        items["is_music"] = random.random(count) < settings.music_share
        items["price"] = np.round(10 * np.exp(log_factors(random, 0.6, count)))
    return items, quality, popularity_error


def _draw_stories(settings: FeedSettings, random: np.random.Generator, count: int) -> np.ndarray:
    """For each item, the recent original that it reposts, or the item itself."""
    numbers = np.arange(count)
    is_repost = random.random(count) < settings.repost_share
    is_repost[0] = False
    latest_original = np.maximum.accumulate(np.where(is_repost, 0, numbers))
    reach = max(settings.catalogue // 5, 1)
    originals = latest_original[np.maximum(numbers - random.integers(1, reach + 1, count), 0)]
    return np.where(is_repost & (numbers - originals < settings.catalogue / 2), originals, numbers)


def _draw_tags(settings: FeedSettings, random: np.random.Generator, count: int) -> np.ndarray:
    """One to `MAX_TAGS` different tags for each item, padded with `NONE`."""
    tags = random.choice(settings.tags, (count, MAX_TAGS), p=_long_tail(settings.tags))
    unused = np.arange(MAX_TAGS) >= random.integers(1, MAX_TAGS + 1, (count, 1))
    for place in range(1, MAX_TAGS):
        unused[:, place] |= (tags[:, :place] == tags[:, [place]]).any(axis=1)
    return np.where(unused, NONE, tags)


def _long_tail(count: int) -> np.ndarray:
    share = 1 / np.sqrt(np.arange(1, count + 1))
    return share / share.sum()
