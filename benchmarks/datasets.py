"""Public logs, each read from the folder that holds its publisher's files."""

from pathlib import Path

import numpy as np
import polars as pl

from wearout.data.log import Log
from wearout.data.sampling import k_core
from wearout.io.read import read_log


def movielens(folder: str | Path) -> Log:
    """MovieLens-100K as RecBole ships it: 10-core, ties in file order, the first genre as the category."""
    options = {"separator": "\t", "quote_char": None}
    clicks = pl.read_csv(Path(folder) / "ml-100k.inter", **options)
    films = pl.read_csv(Path(folder) / "ml-100k.item", infer_schema=False, **options).select(
        item_id=pl.col("item_id:token").cast(pl.Int64),
        category=pl.col("class:token_seq").str.split(" ").list[0],
    )
    tie = pl.int_range(pl.len()).over("user_id:token", "timestamp:float")
    frame = clicks.select(
        user_id="user_id:token",
        item_id="item_id:token",
        timestamp=(pl.col("timestamp:float") * 1_000_000 + tie).cast(pl.Datetime("us")),
    )
    return k_core(read_log(frame.join(films, on="item_id", how="left")), 10)


def beauty(folder: str | Path) -> Log:
    """Amazon Beauty as S3-Rec ships it. It has an order but no times, so a user's clicks are a day apart."""
    lines = [line.split() for line in (Path(folder) / "Beauty.txt").read_text(encoding="ascii").splitlines()]
    frame = pl.DataFrame(
        [(int(user), int(item), day) for user, *items in lines for day, item in enumerate(items)],
        schema=["user_id", "item_id", "day"],
        orient="row",
    )
    return read_log(
        frame.select("user_id", "item_id", timestamp=pl.datetime(2014, 1, 1) + pl.duration(days="day"))
    )


def globo(folder: str | Path, users: int | None = None) -> Log:
    """Globo G1's news clicks, 10-core. `users` keeps only that many users."""
    clicks = pl.scan_csv(Path(folder) / "clicks" / "*.csv", infer_schema=False).select(
        user_id=pl.col("user_id").cast(pl.Int64),
        item_id=pl.col("click_article_id").cast(pl.Int64),
        timestamp=pl.col("click_timestamp").cast(pl.Int64).cast(pl.Datetime("ms")),
    )
    articles = pl.scan_csv(Path(folder) / "articles_metadata*.csv").select(
        item_id="article_id", category="category_id"
    )
    log = k_core(read_log(clicks.join(articles.unique("item_id"), on="item_id", how="left").collect()), 10)
    return first_users(log, users)


def kuairand(folder: str | Path) -> Log:
    """KuaiRand's impressions, for the users who have at least 10."""
    log = read_log(folder, format="kuairand")
    sizes = np.diff(log.user_offsets)
    return log.take(np.repeat(sizes >= 10, sizes))


def first_users(log: Log, users: int | None) -> Log:
    """A sample of so many users, the first by the hashes of their ids, or the whole log."""
    return log if users is None else log.take(np.arange(log.user_offsets[: users + 1][-1]))
