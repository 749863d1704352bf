"""Logs with a planted answer. They share nothing with the simulator."""

import numpy as np
import polars as pl

START = 1_700_000_000


def planted(
    fatigue,
    *,
    seed=0,
    users=1500,
    visits=8,
    items=40,
    size=6,
    rate=0.15,
    life_hours=30,
    withdraw=False,
    taste=0,
):
    """A news feed ranked by noisy quality. `fatigue(views, item)` multiplies the chance of a click.

    Frequent visitors click less, items age and lower slots get less, so the raw curve falls by itself.
    `items` are live at a time. `taste` is the variance of a user's liking for an item.
    """
    random, span = np.random.default_rng(seed), 7 * 86_400
    total = int(items * (1 + span / 3600 / life_hours))
    born = np.sort(random.uniform(-life_hours * 3600, span, total))
    quality = random.lognormal(0, 0.4, total)
    activity = random.lognormal(0, 0.7, users)
    counts = 1 + random.poisson(visits * activity)
    eagerness = random.lognormal(0, 0.3, users) / activity**0.5
    clock = random.uniform(0, span * 0.8, users)
    seen, clicked_before = np.zeros((users, total), np.int16), np.zeros((users, total), bool)
    liking = random.gamma(1 / taste, taste, (users, total)) if taste else np.broadcast_to(1.0, (users, total))
    parts = []
    for visit in range(counts.max()):
        clock += 1 + random.exponential(1, users) * random.choice([300, 20_000], users)
        who = np.flatnonzero((counts > visit) & (clock < span))
        live = np.maximum(np.searchsorted(born, clock[who])[:, None] - 1 - np.arange(items), 0)
        appeal = quality[live] * np.exp(-(clock[who, None] - born[live]) / 3600 / life_hours)
        score = np.log(appeal) + random.normal(0, 0.4, live.shape)
        order = np.argsort(99 * (withdraw & clicked_before[who[:, None], live]) - score)[:, :size]
        item, user = np.take_along_axis(live, order, 1), np.repeat(who, size).reshape(-1, size)
        rested = rate * np.take_along_axis(appeal, order, 1) * eagerness[user] / np.arange(1, size + 1) ** 0.5
        chance = rested * liking[user, item] * fatigue(seen[user, item], item)
        clicked = random.random(item.shape) < chance
        columns = {
            "user_id": user,
            "item_id": item,
            "timestamp": START + clock[user].astype(np.int64),
            "position": np.broadcast_to(np.arange(1, size + 1), item.shape),
            "category": item % 7,
            "clicked": clicked,
        }
        parts.append(pl.DataFrame({name: column.ravel() for name, column in columns.items()}))
        seen[user, item] += 1
        clicked_before[user, item] |= clicked
    return pl.concat(parts)


def retargeted(again_if_clicked, again_if_ignored, *, seed=0, users=30_000):
    """No fatigue and no taste. Each user sees five items, and whether one comes back depends on its click."""
    random = np.random.default_rng(seed)
    user, item = (
        np.repeat(np.arange(users), 5),
        (random.integers(0, 200, (users, 1)) + 7 * np.arange(5)).ravel() % 200,
    )
    chance = random.uniform(0.1, 0.5, users)[user]
    time = START + random.integers(0, 86_400, users)[user] + random.integers(0, 3000, len(user))
    clicked = random.random(len(user)) < chance
    again = random.random(len(user)) < np.where(clicked, again_if_clicked, again_if_ignored)
    first = pl.DataFrame({"user_id": user, "item_id": item, "timestamp": time, "clicked": clicked})
    later = {
        "timestamp": time + random.integers(1, 1000, len(user)),
        "clicked": random.random(len(user)) < chance,
    }
    return pl.concat([first, first.with_columns(**later).filter(again)])


def lockstep(*, staggered, users=1500):
    """Every user sees their own five items six times, an hour apart, with rates of 0.3 x 0.8 ** views."""
    random = np.random.default_rng(0)
    user, views, slot = (axis.ravel() for axis in np.indices((users, 6, 5)))
    start = random.integers(0, 100_000 * staggered + 1, users)[user]
    item = (random.integers(0, 20, users)[user] + slot) % 20
    clicked = random.random(len(user)) < 0.3 * 0.8**views
    columns = {"timestamp": START + start + 3600 * views, "category": item % 2, "clicked": clicked}
    return pl.DataFrame({"user_id": user, "item_id": item, **columns})


def tiring(views, item):
    return 0.8**views


def tireless(views, item):
    return 1.0


def rows(*events, **columns):
    """A log of (user, item, minute, clicked)."""
    user, item, minute, clicked = zip(*events, strict=True)
    times = [START + 60 * each for each in minute]
    return pl.DataFrame({"user_id": user, "item_id": item, "timestamp": times, "clicked": clicked, **columns})


def stories(fatigue, *, seed=0, users=3000, visits=14, stock=60, carousel=0.0, size=5):
    """A feed that knows users' tastes and logs no score. Each story has four items.

    `fatigue(others, story)` multiplies the chance of a click, where `others` counts the earlier impressions
    of the story's other items.
    With the chance `carousel`, a click on home opens a slate of the story's other items and two at random.
    """
    random = np.random.default_rng(seed)
    liking, quality = random.gamma(4, 1 / 4, (users, stock)), random.lognormal(0, 0.3, 4 * stock)
    seen, parts = np.zeros((users, stock, 4), np.int16), []

    def show(who, item, time, surface):
        user, story = np.broadcast_to(who[:, None], item.shape), item // 4
        others = seen[user, story].sum(-1) - seen[user, story, item % 4]
        chance = 0.14 * liking[user, story] * quality[item] / np.arange(1, size + 1) ** 0.3
        chance = chance * fatigue(others, story)
        clicked = random.random(item.shape) < chance
        seen[user, story, item % 4] += 1
        columns = {
            "user_id": user,
            "item_id": item,
            "timestamp": np.broadcast_to(time[:, None], item.shape),
            "position": np.broadcast_to(np.arange(1, size + 1), item.shape),
            "story": story,
            "clicked": clicked,
        }
        table = pl.DataFrame({name: column.ravel() for name, column in columns.items()})
        parts.append(table.with_columns(surface=pl.lit(surface)))
        return clicked

    everyone, clock = np.arange(users), START + random.integers(0, 7 * 86_400, users)
    for _ in range(visits):
        clock = clock + 3600 + random.exponential(80_000, users).astype(np.int64)
        score = 1.5 * np.log(liking).repeat(4, 1) + random.gumbel(size=(users, 4 * stock))
        item = random.permuted(np.argpartition(-score, size)[:, :size], axis=1)
        clicked = show(everyone, item, clock, "home")
        who = np.flatnonzero(clicked.any(1) & (random.random(users) < carousel))
        opened = item[who, clicked[who].argmax(1), None]
        siblings = opened // 4 * 4 + (opened + np.arange(1, 4)) % 4
        strangers = (opened + 4 * random.integers(1, stock - 1, opened.shape) + np.array([0, 4])) % (
            4 * stock
        )
        show(who, random.permuted(np.hstack([siblings, strangers]), axis=1), clock[who] + 60, "related")
    return pl.concat(parts)


def daily_messages(rate=1.0, *, seed=0, users=350, days=42, messages=40):
    """Users join on different days, lose interest, and leave. Each day they get one message, at random.

    A message that they have had before gets `rate` times the clicks.
    """
    random = np.random.default_rng(seed)
    joined, stay = random.integers(0, days - 7, users), 7 + random.geometric(1 / 25, users)
    user, day = (axis.ravel() for axis in np.indices((users, days)))
    active = (day >= joined[user]) & (day < (joined + stay)[user])
    user, day = user[active], day[active]
    item = random.integers(0, messages, len(user))
    is_repeat = ~pl.Series(user * messages + item).is_first_distinct().to_numpy()
    drift = np.exp(-(day - joined[user]) * random.exponential(0.04, users)[user])
    chance = random.beta(2, 5, users)[user] * random.uniform(0.6, 1.4, messages)[item] * drift
    columns = {
        "timestamp": START + 86_400 * day + random.integers(0, 7200, len(user)),
        "category": item % 5,
        "clicked": random.random(len(user)) < chance * np.where(is_repeat, rate, 1),
    }
    return pl.DataFrame({"user_id": user, "item_id": item, **columns})


def lasting_favourites(*, seed=0, users=1500, days=28, size=5):
    """Four items a day are new, and last a week. Six others last throughout, and are wanted again.

    Neither kind's multiplier changes over time.
    """
    random = np.random.default_rng(seed)
    seen, parts = np.zeros((users, 6 + 4 * (days + 7)), bool), []
    user = np.repeat(np.arange(users), size)
    for day in range(days):
        live = np.append(np.arange(6), 6 + 4 * day + np.arange(28))
        item = live[np.argsort(random.random((users, len(live))))[:, :size]].ravel()
        chance = 0.2 * np.where(seen[user, item], np.where(item < 6, 1.4, 0.65), 1)
        columns = {
            "timestamp": START + 86_400 * day + random.integers(0, 40_000, users)[user],
            "clicked": random.random(len(user)) < chance,
        }
        parts.append(pl.DataFrame({"user_id": user, "item_id": item, **columns}))
        seen[user, item] = True
    return pl.concat(parts)
