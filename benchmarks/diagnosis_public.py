"""The diagnosis of two public logs, with all the keys and segments that they have.

python -m benchmarks.diagnosis_public KUAIRAND_FOLDER RANKLENS_FOLDER

RankLens's descriptions are embedded by examples/embeddings, which needs `tokenizers` and `huggingface_hub`.
Give --items to use a table of `item_id`, `genres`, `actors` and `embedding` that was made before.
"""

import argparse
import gzip
import json
from pathlib import Path

import polars as pl

import wearout
from wearout.diagnosis.results import by_key


def films(folder):
    from examples.embeddings.embed_titles import embed

    with gzip.open(Path(folder) / "events.jsonl.gz", "rt", encoding="utf-8") as lines:
        events = [event for event in map(json.loads, lines) if event["event"] == "item"]
    fields = {event["item"]: {each["name"]: each["value"] for each in event["fields"]} for event in events}
    lists = {name: [film.get(name, []) for film in fields.values()] for name in ("genres", "actors")}
    vectors = embed([film.get("description", "") for film in fields.values()])
    return pl.DataFrame({"item_id": list(fields), **lists, "embedding": vectors})


def show(name, diagnosis):
    print(
        f"{name}: {diagnosis.log.rows:,} impressions, {len(diagnosis.segments.get('surface', ()))} surfaces"
    )
    for key, fatigue in by_key(diagnosis).items():
        rate = fatigue.pooled
        interval = f"{rate.value:.2f} ({rate.low:.2f} to {rate.high:.2f})" if rate and rate.low else "no rate"
        print(f"  {key}: {interval}, {fatigue.verdict}, {fatigue.repeats:,} repeats")
    if found := diagnosis.near_duplicates:
        print(f"  {found.grouped_items} near-duplicates at {found.threshold}: {found.examples[:3]}")
    for outcome, points in diagnosis.volume_fatigue.outcomes_by_exposure.items():
        print(f"  {outcome} by volume: {[round(point.mean.value, 4) for point in points]}")


def main(kuairand, ranklens, items):
    reading = {"groups": ["author_id"], "outcomes": ["is_hate"]}  # `tab` and `tag` are read by default.
    show("KuaiRand", wearout.diagnose(kuairand, format="kuairand", **reading))
    reading = {"items": items or films(ranklens), "groups": ["actors"]}  # The genres are the category.
    show("RankLens", wearout.diagnose(ranklens, format="metarank", **reading))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kuairand")
    parser.add_argument("ranklens")
    parser.add_argument("--items")
    main(**vars(parser.parse_args()))
