import shutil

import pytest

import wearout
from tests.rankers.test_format import FOLDER
from wearout.rankers import bundle
from wearout.rankers.base import Settings
from wearout.rankers.manifest import model_id
from wearout.rankers.model_history import HISTORY, MODELS_KEPT, ModelHistory
from wearout.rankers.rules.simple import Ctr
from wearout.runtime.outputs import new_folder


def save(folder, mean):
    bundle.save_ranker(Ctr(Settings(), mean), folder)
    return model_id(folder)


def mean_of(folder):
    return wearout.load(folder).ranker.mean


def test_a_rollback_restores_the_previous_model_and_can_be_undone(tmp_path, command):
    ids = [save(tmp_path, mean) for mean in (0.1, 0.2, 0.3)]
    status, printed, _ = command("rollback", tmp_path)
    assert (status, mean_of(tmp_path)) == (0, 0.2) and ids[1] in printed
    assert wearout.rollback(tmp_path) == ids[2]
    assert wearout.rollback(tmp_path, to=ids[0]) == ids[0]
    assert mean_of(tmp_path) == 0.1


def test_a_rollback_without_such_a_model_changes_nothing(tmp_path):
    first = save(tmp_path, 0.1)
    save(tmp_path, 0.1)
    with pytest.raises(wearout.InputError, match="no earlier model"):
        wearout.rollback(tmp_path)
    save(tmp_path, 0.2)
    with pytest.raises(wearout.InputError, match=first):
        wearout.rollback(tmp_path, to="other")
    (tmp_path / HISTORY / first / "manifest.json").write_text("{}")
    with pytest.raises(wearout.InputError, match="damaged"):
        wearout.rollback(tmp_path)
    assert mean_of(tmp_path) == 0.2


def test_a_format_1_model_comes_back_byte_for_byte_even_if_the_current_one_is_damaged(tmp_path):
    with new_folder(tmp_path, "model") as draft:
        shutil.copytree(FOLDER / "far", draft, dirs_exist_ok=True)
    save(tmp_path, 0.1)
    (tmp_path / "manifest.json").unlink()
    wearout.rollback(tmp_path)
    for name in ("manifest.json", "trees.txt"):
        assert (tmp_path / name).read_bytes() == (FOLDER / "far" / name).read_bytes()
    assert wearout.load(tmp_path).ranker.trained_until is None


def test_old_models_are_removed_but_not_the_served_one(tmp_path):
    served = save(tmp_path, 0.5)
    history = ModelHistory(tmp_path)
    history.set_mark("served", served)
    ids = [save(tmp_path, number / 100) for number in range(MODELS_KEPT + 3)]
    assert history.ids() == [*ids[-2::-1][:MODELS_KEPT], served]
    assert {path.name for path in (tmp_path / HISTORY).iterdir() if path.is_dir()} == set(history.ids())


def test_a_model_that_is_replaced_while_it_loads_is_loaded_again(tmp_path, monkeypatch):
    save(tmp_path, 0.1)
    try_out = bundle._try_out

    def replacing(ranker):
        monkeypatch.setattr(bundle, "_try_out", try_out)
        save(tmp_path, 0.2)

    monkeypatch.setattr(bundle, "_try_out", replacing)
    ranker, loaded = bundle.load_with_id(tmp_path)
    assert (ranker.mean, loaded) == (0.2, model_id(tmp_path))


def test_a_run_keeps_the_model_that_it_replaces_and_records_how_far_it_was_trained(tmp_path):
    feed = wearout.simulate(rows=2000, click_rate=0.2).frame
    run = wearout.run(feed)
    run.save(tmp_path)
    assert wearout.load(tmp_path).ranker.trained_until == wearout.read_log(feed).time.max()
    earlier = save(tmp_path / "model", 0.1)
    run.save(tmp_path)
    assert wearout.rollback(tmp_path) == earlier == model_id(tmp_path / "model")
    assert (tmp_path / "report.html").is_file()
