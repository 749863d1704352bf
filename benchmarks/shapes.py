"""Made-up logs of many shapes. They share no code with the simulator, which the product was profiled on."""

from dataclasses import dataclass

import numpy as np
import polars as pl

START, DAYS = 1_735_689_600, 21
EMBEDDING_WIDTH = 64


@dataclass(frozen=True)
class Shape:
    rows: int
    rows_a_user: int = 120
    rows_an_item: int = 60
    list_length: int = 6
    long_ids: bool = False
    """Ids of 36 and about 200 characters, with ISO times, in CSV."""
    app: bool = False
    """Three surfaces, a production score, two groups, two segments, two outcomes, and `items`."""

    @property
    def ending(self):
        return "csv" if self.long_ids else "parquet"

    def frame(self, seed=5):
        """A third of each user's showings come from 20 items of their own, which wear out."""
        draw = np.random.default_rng(seed)
        lists, length = self.rows // self.list_length, self.list_length
        users, items = max(self.rows // self.rows_a_user, 1), max(self.rows // self.rows_an_item, 50)
        user = np.repeat(draw.integers(0, users, lists), length)
        popular = (items * draw.random(len(user)) ** 2).astype(np.int64)
        own = (user * 7919 + draw.integers(0, 20, len(user))) % items
        frame = pl.DataFrame(
            {
                "user_id": user,
                "item_id": np.where(draw.random(len(user)) < 1 / 3, own, popular),
                "timestamp": np.repeat(START + np.sort(draw.integers(0, DAYS * 86_400, lists)), length),
                "position": np.tile(np.arange(1, length + 1), lists),
            }
        ).unique(["user_id", "timestamp", "item_id"], keep="first", maintain_order=True)
        seen = frame.select(pl.int_range(pl.len()).over("user_id", "item_id")).to_series().to_numpy()
        appeal = draw.beta(2, 8, items)[frame["item_id"].to_numpy()]
        chance = appeal * (0.3 + 0.7 * 0.6**seen) / frame["position"].to_numpy() ** 0.4
        frame = frame.with_columns(
            clicked=(draw.random(len(frame)) < chance).astype(np.int8),
            category=pl.format("topic {}", pl.col("item_id") % 40),
            arm=pl.when(pl.col("user_id") % 2 == 0).then(pl.lit("control")).otherwise(pl.lit("test")),
        )
        if self.app:
            return _with_app_columns(frame, appeal, draw)
        if not self.long_ids:
            return frame
        return frame.with_columns(
            user_id=pl.format("3f2c9a1e-7b4d-4e8a-9c6f-{}", pl.col("user_id").cast(pl.String).str.zfill(12)),
            item_id=pl.format(f"https://news.example/{'a-long-headline-' * 11}{{}}", "item_id"),
            timestamp=pl.from_epoch("timestamp").dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
        )

    def items(self, seed=6):
        """An app's table of items. The last fifth are near-duplicates of the first."""
        draw, count = np.random.default_rng(seed), max(self.rows // self.rows_an_item, 50)
        vectors, copies = draw.normal(size=(count, EMBEDDING_WIDTH)).astype(np.float32), count // 5
        vectors[-copies:] = vectors[:copies] + 0.1 * vectors[-copies:]
        item = pl.col("item_id")
        return pl.DataFrame({"item_id": np.arange(count), "embedding": vectors}).with_columns(
            author=pl.format("author {}", item % max(count // 25, 5)),
            tags=pl.format("tag {}|tag {}|tag {}", item % 31, 31 + item % 53, 84 + item % 97),
            kind=pl.when(item % 4 == 0).then(pl.lit("music")).otherwise(pl.lit("story")),
        )


def _with_app_columns(frame, appeal, draw):
    """A push keeps only the first row of its slate."""
    surfaces = pl.Series(["home"] * 6 + ["related"] * 3 + ["push"])
    return frame.with_columns(
        surface=surfaces.gather(frame["timestamp"] % len(surfaces)),
        base_score=appeal * draw.lognormal(0, 0.3, len(frame)),
        country=pl.Series(["DE", "FR", "US"]).gather(frame["user_id"] % 3),
        revenue=pl.col("clicked") * pl.Series(draw.exponential(1, len(frame))),
        hide=draw.random(len(frame)) < 0.003,
    ).filter((pl.col("surface") != "push") | (pl.col("position") == 1))


USUAL = 300_000
SHAPES = {
    "tiny": Shape(3000),
    "usual": Shape(USUAL),
    "10x": Shape(10 * USUAL),
    "many users": Shape(USUAL, rows_a_user=2, list_length=2),
    "many items": Shape(USUAL, rows_an_item=1),
    "long histories": Shape(USUAL, rows_a_user=20_000),
    "long ids": Shape(USUAL, long_ids=True),
    "app": Shape(USUAL, app=True),
    "app 10x": Shape(10 * USUAL, app=True),
}
