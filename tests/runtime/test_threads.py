import threading
import time

import numpy as np  # noqa: F401  It loads the BLAS that is limited.
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from wearout.runtime.threads import in_threads, on_worker_thread, one_blas_thread, side_by_side


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_an_interrupt_stops_the_work_on_the_side():
    started, done = threading.Event(), []

    def part(number):
        started.set()
        time.sleep(0.01)
        done.append(number)

    def interrupted():
        started.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        side_by_side(interrupted, lambda: in_threads(part, range(3000)))
    assert 0 < len(done) < 3000


def test_the_work_on_the_side_may_use_threads_once_it_is_alone():
    looked = threading.Event()

    def second():
        shared = on_worker_thread()
        looked.set()
        deadline = time.monotonic() + 30
        while on_worker_thread() and time.monotonic() < deadline:
            time.sleep(0.001)
        return shared, on_worker_thread()

    assert side_by_side(looked.wait, second) == (True, (True, False))


def test_blas_stays_limited_until_the_last_block_is_left():
    if not blas_threads():
        pytest.skip("NumPy's BLAS cannot be limited here")
    with threadpool_limits(2, "blas"):
        before, first, second = blas_threads(), one_blas_thread(), one_blas_thread()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
        second.__exit__(None, None, None)
        assert blas_threads() == before
