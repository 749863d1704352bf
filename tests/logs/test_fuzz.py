"""Whatever a file holds, the outcome is a result or one InputError, with nothing else printed."""

import csv
import io
import os
import random

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.logs.damage import ITEMS, LOGS, damaged
from wearout import InputError
from wearout.logs.read import read_candidates, read_history, read_log
from wearout.logs.sources import text
from wearout.logs.sources.panics import panics_as_errors


@pytest.mark.parametrize("kind", [*LOGS, "items"])
def test_damaged_files_raise_only_input_errors(saved, capfd, kind):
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
    assert "panicked" not in capfd.readouterr().err


def test_a_panic_is_an_error_that_prints_nothing_while_other_output_is_kept(capfd):
    with pytest.raises(pl.exceptions.PolarsError, match="damage"), panics_as_errors():
        os.write(2, b"thread 'main' panicked at src/lib.rs\n")
        raise pl.exceptions.PanicException("damage")
    with panics_as_errors():
        os.write(2, b"a note\n")
    assert capfd.readouterr().err == "a note\n"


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
