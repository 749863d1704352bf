import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wearout.data.identities import as_people, people_of, resolve_links


@pytest.mark.parametrize(
    ("links", "people"),
    [
        ("aU bU", "aU bU"),
        ("ab bU", "aU bU"),
        ("aU aV bU", "bU"),
        ("ab bU bV", "ab"),
        ("ab aU bU", "aU bU"),
        ("ab ba ca", "ba ca"),
        ("ab ba bU", "aU bU"),
        ("aa", ""),
    ],
)
def test_chains_join_and_shared_devices_do_not(links, people):
    assert resolve_links(map(tuple, links.split())) == dict(map(tuple, people.split()))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.sampled_from("abcdefgh")] * 2), unique=True, max_size=8))
def test_a_table_gives_the_same_people_in_any_order(links):
    table = pl.DataFrame(links, dict.fromkeys(["anonymous_id", "user_id"], pl.String), orient="row")
    people = dict(people_of(table).iter_rows())
    assert people == resolve_links(reversed(links))
    assert not people.keys() & set(people.values())


def test_integer_ids_stay_integers_if_they_can():
    people = pl.DataFrame({"anonymous_id": ["1", "2"], "user_id": ["7", "007"]})
    assert as_people(pl.Series([1, 3]), people).to_list() == [7, 3]
    assert as_people(pl.Series([1, 2, 3]), people).to_list() == ["7", "007", "3"]
