import json
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

import polars as pl
import pytest
from hatchling.builders.wheel import WheelBuilder

import wearout
from benchmarks.serving_rig import free_port
from tests.examples.tiny import tiny_feeds
from wearout.rankers import registry

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WEAROUT_TOKEN", raising=False)


def run(script):
    with tiny_feeds():
        return runpy.run_path(str(EXAMPLES / script), run_name="__main__")


def test_a_feed_engineer_goes_from_a_log_to_a_live_experiment_and_a_rollback():
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with subprocess.Popen(
        ["bash", EXAMPLES / "feed_engineer/go_live.sh"],
        env=os.environ | {"PATH": path, "PORT": str(free_port()), "ROWS": "15000"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as script:
        try:
            output = script.communicate(timeout=900)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)
    assert script.returncode == 0
    first, retrained, rolled_back = (
        json.loads(line)["arms"]["rested"] for line in output.splitlines() if line.startswith("{")
    )
    assert retrained["model"] == "far-plus" and not retrained["new_model_refused"]
    assert retrained["model_id"] != first["model_id"] == rolled_back["model_id"]
    assert Path("out/report.html").is_file() and 'wearout_clicks_total{arm="rested",surface="home"}' in output

    test = json.loads(Path("abtest/abtest.json").read_text())
    assert test["counts_everyone_assigned"] and test["sizes_as_planned"]
    clicks = sum(arm["users"] * arm["metrics"]["plays"]["value"] for arm in test["arms"].values())
    before, after = (pl.read_parquet(name)["clicked"].sum() for name in ("log.parquet", "live.parquet"))
    assert clicks == pytest.approx(after - before) and clicks > 0


def test_an_analyst_gets_features_that_line_up_with_their_own_rows(capsys):
    table = (names := run("analyst/notebook.py"))["table"]
    earlier = table.groupby(["user_id", "item_id"])["timestamp"].rank(method="min") - 1
    assert len(table) == len(names["shown"]) and (table["views_before"] == earlier).all()
    assert "AUC with the fatigue features: 0." in capsys.readouterr().out
    assert Path("report/report.html").is_file()


def test_a_researcher_compares_their_own_network_and_ranks_without_pytorch(tmp_path, monkeypatch):
    import torch  # noqa: F401  (Networks then train in this process.)

    (wheel,) = WheelBuilder(str(EXAMPLES / "researcher")).build(directory="dist", versions=["standard"])
    with ZipFile(wheel) as files:
        files.extractall("site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(registry, "plugins", registry.plugins.__wrapped__)
    names = run("researcher/experiment.py")
    assert set(names["compared"].models) == {"logged", "ctr", "din", "fading"}
    script = (
        "import sys, wearout; live = wearout.Reranker('model')\n"
        "live.record([{'user_id': 1, 'item_id': 'seen', 'timestamp': 1000, 'clicked': 0}])\n"
        "best, other = live.rank(1, ['seen', 'new'], timestamp=1060)\n"
        "print(best.item_id, best.score > other.score, 'torch' in sys.modules)"
    )
    served = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": "site"})
    assert served.split() == [b"new", b"True", b"False"]


def test_embeddings_of_titles_find_a_reworded_story(monkeypatch):
    hub, script = pytest.importorskip("huggingface_hub"), str(EXAMPLES / "embeddings/embed_titles.py")
    try:
        hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    except OSError:
        pytest.skip("The model cannot be downloaded")
    titles = ["Storm closes the harbour", "Storm closes harbour", "Ten quick pasta recipes", None]
    pl.DataFrame({"item_id": list("abcd"), "title": titles}).write_csv("items.csv")
    monkeypatch.setattr(sys, "argv", [script, "items.csv", "items.parquet"])
    runpy.run_path(script, run_name="__main__")
    rows = pl.DataFrame({"user_id": 1, "item_id": list("abcd"), "timestamp": 1_700_000_000, "clicked": 0})
    found = wearout.read_log(rows, items="items.parquet").embeddings
    assert [{pair.item, pair.other} for pair in found.examples] == [{"a", "b"}] and len(found.keys) == 3
