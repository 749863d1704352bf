"""The simulated feeds on which rankers are judged. Settings are tuned on others, never on these."""

import numpy as np

JUDGED = {
    "popular": {"seed": 701},
    "personalised": {"seed": 702, "ranker": "personalised"},
    "random": {"seed": 703, "ranker": "random", "catalogue": 80},
    "rising": {"seed": 704, "item_fatigue": "rising"},
    "strong": {"seed": 705, "item_strength": 0.3, "item_recovery_hours": 12, "category_strength": 0.1},
    "withdrawn": {"seed": 706, "withdraw_clicked": True, "click_rate": 0.03},
    "no fatigue": {"seed": 707, "fatigue": False},
}


def varied_app(seed, **fixed):
    """The settings of an `app` feed whose assumptions are drawn from the seed. Tune on seeds under 100."""
    random = np.random.default_rng(seed)
    ranges = {
        "sessions": (8, 30),
        "click_rate": (0.04, 0.12),
        "position_bias": (0.15, 0.7),
        "scroll_rate": (0.85, 1),
        "related_rate": (0.3, 0.9),
        "pushes_per_day": (0.7, 3),
        "ranker_error": (0.1, 0.5),
        "ranker_noise": (0.1, 0.5),
        "repost_share": (0.15, 0.4),
        "embedding_noise": (0.1, 0.4),
        "music_share": (0, 0.3),
        "item_strength": (0.1, 0.4),
        "item_recovery_hours": (24, 168),
        "similar_strength": (0.06, 0.25),
        "push_strength": (0.05, 0.35),
        "annoyance": (0, 0.01),
    }
    drawn = {name: round(random.uniform(low, high), 3) for name, (low, high) in ranges.items()}
    drawn["production_cap"] = int(random.choice([0, 2, 3, 4]))
    drawn["catalogue"] = int(random.choice([150, 300, 600]))
    return {"scenario": "app", "seed": seed} | drawn | fixed
