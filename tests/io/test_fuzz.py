"""Whatever a file holds, the outcome is a result or one InputError, with nothing else printed."""

import csv
import io
import random

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.io.damage import ITEMS, LOGS, damaged
from tests.io.history import read_history
from wearout import InputError
from wearout.io.read import read_candidates, read_log
from wearout.io.sources import text


@pytest.mark.parametrize("kind", [*LOGS, "items"])
def test_damaged_files_raise_only_input_errors(saved, kind):
    content, format_name = LOGS.get(kind, (ITEMS, None))
    history = pl.DataFrame({"user_id": [1], "item_id": [1], "timestamp": [1]})
    draw, outcomes = random.Random(kind), set()
    for attempt in range(25):
        path, skip = saved(damaged(content, draw) if attempt else content), attempt % 2 == 1
        try:
            if kind == "items":
                read_history(history, items=path, features="price", skip_bad_rows=skip)
            else:
                (read_log if attempt % 3 else read_candidates)(path, format=format_name, skip_bad_rows=skip)
            outcomes.add("read")
        except InputError:
            assert attempt
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@settings(max_examples=60)
@given(
    st.lists(st.tuples(*[st.text('a,;"\n\t é', max_size=6).map("<{}>".format)] * 2), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([1, 20, 1000]),
)
def test_any_text_that_a_csv_writer_saves_comes_back(tmp_path_factory, cells, separator, quoting, chunk):
    rows = [(user, time, item) for time, (user, item) in enumerate(cells)]
    content, path = io.StringIO(), tmp_path_factory.getbasetemp() / "written.csv"
    csv.writer(content, delimiter=separator, quoting=quoting).writerows([("uid", "ts", "iid"), *rows])
    path.write_bytes(content.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_CHARACTERS", chunk)
        assert read_candidates(path)[1].rows() == rows
