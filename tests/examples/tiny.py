from unittest.mock import patch

from wearout.simulation.settings import FeedSettings


def tiny_feeds(rows=5000):
    """Within this context, no simulated feed is longer than `rows`, whatever was asked for."""
    return patch.object(
        FeedSettings, "rows", property(lambda feed: min(vars(feed)["rows"], rows)), create=True
    )
