import json

import pytest

SHOP = (
    '"userID";"objectID";"eventType";"position";"date"\n'
    '"1";"7";"listed";"top box";"2018-07-20 17:45:30"\n'
    '"1";"7";"listed";"top box";"2018-07-20 17:45:30"\n'
    '"1";"8";"listed";"top box";"2018-07-20 17:45:30"\n'
    '"1";"7";"opened";"top box";"2018-07-20 17:45:40"\n'
    '"2";"9";"opened";"top box";"2018-07-21 08:00:00"\n'
    '"1";"7";"ordered";"undefined";"2018-07-22 09:00:00"\n'
)
EVENTS = ("--shown-event", "listed", "--click-event", "opened")


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop.csv").write_text(SHOP)
    return tmp_path / "shop.csv"


def test_messages_lead_to_the_options_that_a_log_needs(command, shop):
    status, _, error = command("check", shop)
    assert status == 2
    assert all(text in error for text in ("'listed' (3)", "--shown-event", "--click-event"))
    status, _, error = command("check", shop, *EVENTS)
    assert status == 2
    assert all(text in error for text in ("shop.csv, line 2", "'top box'", "--column position="))


def test_json_counts_showings_after_merging(command, shop):
    status, output, error = command("check", shop, *EVENTS, "--column", "position=", "--json")
    assert status == 0
    assert json.loads(output) == {
        "layout": "events",
        "rows": 2,
        "users": 1,
        "items": 2,
        "impressions": 1,
        "clicks": 1,
        "start": "2018-07-20T17:45:30+00:00",
        "end": "2018-07-20T17:45:30+00:00",
        "merged": {"duplicates": 1, "clicks joined to their showing": 1},
        "set_aside": {"clicks with no showing": 1, "'ordered' events": 1},
        "columns": {"user_id": "userID", "item_id": "objectID", "timestamp": "date", "event": "eventType"},
    }
    assert "user_id=userID" in error
    assert "No category column" in error


def test_the_plain_report_has_the_same_counts(command, shop):
    lines = command("check", shop, *EVENTS, "--column", "position=")[1].splitlines()
    assert ["rows", "2"] in [line.split() for line in lines]
    assert "slates       1" in lines
    assert "set aside    1 'ordered' events" in lines
