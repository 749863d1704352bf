"""Each page's blocks run from top to bottom, in a folder of tiny simulated files.

Of a shell block, the `wearout` and `curl` lines run. `test_references.py` only parses the rest: blocks marked
`<!-- parsed only -->`, and whatever names an address, Spark, or the FRec paper's many networks.
"""

import gzip
import json
import re
import shutil
import subprocess
from contextlib import ExitStack

import polars as pl
import pytest

import wearout
from benchmarks.serving_rig import Server
from tests.docs.manual import PAGES, blocks, commands
from tests.examples.tiny import tiny_feeds

OUT_OF_REACH = re.compile(r"://|\bspark\b|--paper frec")
FEWER = {"--trials": "2", "--seeds": "2", "--trial-days": "1"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with tiny_feeds():
        feed = wearout.simulate(ranker="personalised", arms=True).frame.select(pl.exclude("^true_.*$"))
    last_to_click = feed.filter(pl.col("clicked") == 1).sort("timestamp")["user_id"][-1]
    feed = feed.with_columns(pl.col("user_id") - last_to_click + 42)  # The user whom the pages name.
    feed.write_csv(folder / "log.csv")
    for name in ("log", "feed", "impressions"):
        feed.write_parquet(folder / f"{name}.parquet")
    feed.write_parquet(folder / "feed/part.parquet", mkdir=True)
    (folder / "logs").mkdir()
    (folder / "logs/2024-03.csv.gz").write_bytes(
        gzip.compress(feed.rename({"user_id": "visitor_key"}).write_csv().encode())
    )
    clicks = feed.filter(pl.col("clicked") == 1).select("user_id", "item_id", "timestamp", "category")
    clicks.write_parquet(folder / "clicks.parquet")
    feed.tail(50).drop("clicked", "click_time", "dwell").write_parquet(folder / "candidates.parquet")
    feed.select("item_id", "category", "author").unique().write_csv(folder / "items.csv")
    feed.select("user_id", "gender", "age").unique().write_csv(folder / "users.csv")
    wearout.train(feed, "far", trees=2).save(folder / "model")
    return folder


class Shell:
    def __init__(self, command, cleanup):
        self.command, self.cleanup, self.server = command, cleanup, None

    def run(self, words):
        match words:
            case ["wearout", "serve", *arguments]:
                self.server = self.cleanup.enter_context(Server(*arguments))
            case ["wearout", *arguments]:
                status, _, errors = self.command(*fewer(arguments))
                assert status == 0, errors
            case ["curl", address, *arguments] if address.startswith("localhost:8000/"):
                address = address.replace("8000", str(self.server.port), 1)
                reply = subprocess.run(["curl", address, *arguments], capture_output=True, check=True).stdout
                assert "error" not in json.loads(reply)


def fewer(arguments):
    if arguments[0] == "tune" and "--trials" not in arguments:
        arguments = [*arguments, "--trials", "30"]
    return [FEWER.get(before, word) for before, word in zip(["", *arguments], arguments, strict=False)]


@pytest.mark.parametrize("page", [page for page in PAGES if any(block.runs for block in blocks(page))])
def test_a_page_works_as_written(page, files, tmp_path, monkeypatch, command):
    import torch  # noqa: F401  (Networks then train in this process.)

    monkeypatch.chdir(shutil.copytree(files, tmp_path / "folder"))
    for variable in ("WEAROUT_STORE", "WEAROUT_TOKEN"):
        monkeypatch.delenv(variable, raising=False)
    frame = pl.read_parquet("log.parquet").to_pandas()
    names = {"wearout": wearout, "frame": frame, "log": wearout.read_log(frame)}
    names["candidates"] = pl.read_parquet("candidates.parquet").to_pandas()
    with tiny_feeds(), ExitStack() as cleanup:
        shell = Shell(command, cleanup)
        for block in blocks(page):
            if block.runs and block.language == "python" and not OUT_OF_REACH.search(block.code):
                exec(compile(block.code, block.place, "exec"), names)
            for words in commands(block.code) if block.runs and block.language == "sh" else ():
                if not OUT_OF_REACH.search(" ".join(words)):
                    shell.run(words)
