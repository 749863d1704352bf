import multiprocessing

import polars as pl
import pytest

import wearout


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("work", [wearout.read_log, wearout.diagnose])
def test_a_forked_child_gets_an_error_and_does_not_hang(work):
    frame = pl.DataFrame({"user_id": [2, 1], "item_id": "a", "timestamp": 1, "clicked": 0}).sort("user_id")

    def child():
        with pytest.raises(wearout.InputError, match="spawn"):
            work(frame)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0
    assert len(wearout.read_log(frame)) == 2
