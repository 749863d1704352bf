import os
import time

import pytest

from wearout.cli.demo import SLOW_TO_COMPILE
from wearout.runtime import precompile


@pytest.mark.parametrize("module", SLOW_TO_COMPILE)
def test_the_modules_that_the_demo_precompiles_have_kernels(module):
    assert precompile.kernels_of(module)


def test_another_process_fills_the_cache_while_the_block_runs(tmp_path, monkeypatch):
    source = "from numba import int64\nfrom wearout.runtime.compiled import kernel\n"
    (tmp_path / "tiny.py").write_text(source + "@kernel(int64)\ndef twice(number): return 2 * number\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(precompile, "cores", lambda: 2)
    deadline = time.monotonic() + 120
    with precompile.precompiling(["tiny"]):
        while not any(tmp_path.rglob("tiny.twice*.nbc")) and time.monotonic() < deadline:
            time.sleep(0.05)
    assert any(tmp_path.rglob("tiny.twice*.nbc"))
