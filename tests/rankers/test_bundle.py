import json
import random
import subprocess
import sys

import pytest

import wearout
from tests.rankers.damage import damage_model
from tests.rankers.test_format import FOLDER


@pytest.fixture(scope="module")
def feed():
    return wearout.simulate(rows=5000, seed=2, click_rate=0.2).frame


@pytest.fixture(scope="module")
def far(feed):
    return wearout.train(feed, "far", trees=5, patience=0)


@pytest.fixture
def folder(far, tmp_path):
    far.save(tmp_path / "model")
    return tmp_path / "model"


def test_retraining_into_a_folder_leaves_the_new_model_whole_for_a_new_process(feed, folder):
    wearout.train(feed, "ctr").save(folder)
    code = "import sys, wearout; print(wearout.load(sys.argv[1]).name, 'lightgbm' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True).split() == [
        "ctr",
        "False",
    ]
    assert not (folder / "trees.txt").exists()


def test_the_manifest_states_its_format_features_and_inputs(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["format_version"] == 2
    assert len(manifest["state"]["features"]) == 34
    assert manifest["inputs"] == ["age", "category", "gender", "position", "published"]


def test_a_newer_format_is_refused(folder):
    (folder / "manifest.json").write_text(json.dumps({"format_version": 3, "anything": "else"}))
    with pytest.raises(wearout.InputError, match=r"format version 3.*Upgrade"):
        wearout.load(folder)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(wearout.InputError, match="not a saved model"):
        wearout.load(tmp_path)


@pytest.mark.parametrize("name", ["manifest.json", "trees.txt"])
def test_a_damaged_file_is_refused_or_changes_nothing(far, folder, name):
    draw, original = random.Random(0), (folder / name).read_bytes()
    refused = 0
    for _ in range(150):
        place = draw.randrange(len(original))
        damage = draw.choice([b"", bytes([draw.randrange(256)]), b"9", b"[]", b"null"])
        (folder / name).write_bytes(
            original[:place] + damage + original[place + draw.choice([1, 9, 10**6]) :]
        )
        try:
            loaded = wearout.load(folder).ranker
        except wearout.InputError:
            refused += 1
        else:
            assert (loaded.encoder, loaded.settings) == (far.ranker.encoder, far.ranker.settings)
            assert loaded.forest.text == far.ranker.forest.text
    assert refused > 100


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "file",
    [
        "far-plus/manifest.json",
        "discount/manifest.json",
        "far/trees.txt",
        "comirec-sa/scores.onnx",
        "comirec-sa/tables.safetensors",
        "comirec-sa/item_ids.parquet",
    ],
)
def test_damage_that_passes_the_checksums_is_refused_or_scores(tmp_path, capfd, file):
    log = wearout.read_log(FOLDER / "log.parquet", groups="author", features="device")
    draw, path, refused = random.Random(file), FOLDER / file, 0
    for _ in range(30):
        damage_model(path.parent, tmp_path, path.name, draw)
        try:
            assert len(wearout.load(tmp_path).rank(log, log)) == len(log)
        except wearout.InputError:
            refused += 1
    assert refused and not capfd.readouterr().out
