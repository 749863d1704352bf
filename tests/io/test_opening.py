import pytest

from wearout import InputError, read_log
from wearout.io.opening import check_not_read
from wearout.io.options import ReadOptions
from wearout.runtime.outputs import new_folder

LOG = "user_id,item_id,timestamp,clicked,city\nu,a,1700000001,0,123456789\n"


@pytest.mark.parametrize("pattern", ["", "*", "**"])
def test_an_output_below_a_logs_folder_is_not_more_log(tmp_path, pattern):
    (tmp_path / "log.csv").write_text(LOG)
    with new_folder(tmp_path / "out", "comparison") as out:
        (out / "scores.csv").write_text(LOG.replace("u,a", "v,b"))
    assert len(read_log(tmp_path / pattern)) == 1
    assert len(read_log(tmp_path / "out")) == len(read_log(tmp_path / "out" / "scores.csv")) == 1


def test_an_output_may_not_replace_what_is_read(tmp_path):
    log, other = tmp_path / "log.csv", tmp_path / "other.csv"
    log.write_text(LOG)
    other.write_text(LOG)
    for options, source in (
        (ReadOptions(), [log]),
        (ReadOptions(), tmp_path),
        (ReadOptions(items=log), other),
    ):
        with pytest.raises(InputError, match="would be lost"):
            check_not_read(log, options, source)
    check_not_read(other, ReadOptions(), log)
    check_not_read(tmp_path / "new.csv", ReadOptions(), tmp_path)


def test_a_label_feature_keeps_digits_that_a_number_would_lose(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    city = read_log(tmp_path / "log.csv", label_features=["city"]).features["city"]
    assert city.decode().to_list() == [123456789]


def test_a_ready_log_refuses_columns_that_it_was_read_without(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    log = read_log(tmp_path / "log.csv", groups=["city"])
    assert read_log(log, groups=["city"]) is log
    for late in ({"groups": ["author"]}, {"items": tmp_path / "log.csv"}):
        with pytest.raises(InputError, match="was read without"):
            read_log(log, **late)
