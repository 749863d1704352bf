"""A deleted user stays deleted, and leaves no trace of their id."""

import random
import time

import pytest

from tests.serving.conftest import contents
from tests.serving.probe import Probe, event, frame
from wearout import InputError, Reranker
from wearout.serving.export import stored_frame


def test_retries_and_reloads_bring_nothing_back_but_later_events_are_stored(place):
    now = time.time()
    earlier = [event("a", 0, "ada@example.com") | {"timestamp": at} for at in (now - 60, now + 3600)]
    with Reranker(Probe(), place, history=earlier) as live:
        live.delete_user("ada@example.com")
        assert b"ada@" not in b"".join(key + value for key, value in contents(live.store).items())
        assert (live.record(earlier).ignored, live.record(frame(earlier)).ignored) == (2, 2)
        assert stored_frame(live.store).is_empty()
        assert live.record([earlier[0] | {"timestamp": now + 3601}]).accepted == 1


def test_an_empty_id_is_refused_and_a_padded_one_deletes_its_user():
    with Reranker(Probe(), history=[event("a", 0, "ada ")]) as live:
        with pytest.raises(InputError, match="empty"):
            live.delete_user("")
        live.delete_user("ada ")
        assert stored_frame(live.store).is_empty()


def test_a_deleted_id_is_in_none_of_sqlites_files_while_the_store_is_open(tmp_path):
    chance, users = random.Random(0), [f"person{number:04}@example.com" for number in range(400)]
    with Reranker(Probe(), tmp_path / "s.db") as live:
        for minute in range(40):
            live.record(
                [
                    event(f"i{slot}", minute, user, impression_id=f"{user}/{minute}")
                    for user in chance.sample(users, 150)
                    for slot in range(chance.randrange(1, 6))
                ]
            )
        for user in users[:200]:
            live.delete_user(user)
        data = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert [user for user in users if user.encode() in data] == users[200:]
