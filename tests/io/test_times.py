from datetime import UTC, date, datetime

import polars as pl
import pytest

from wearout import InputError
from wearout.data.scalars import parse_category, parse_flag, parse_id
from wearout.data.times import TimeFormat, parse_time
from wearout.io.read import read_log
from wearout.io.sources import text

MOMENT = int(datetime(2024, 3, 14, 15, 9, 26, tzinfo=UTC).timestamp())


def times(values, **options):
    frame = pl.DataFrame({"user_id": range(len(values)), "item_id": 1, "timestamp": values})
    log = read_log(frame, **options)
    return log.time[log.source_row.argsort()].tolist()


def single_time(value, timezone="UTC", time_format=None):
    return parse_time(value, TimeFormat.of(timezone, time_format))


SPELLINGS = [
    *(str(MOMENT * 1000**power) for power in range(4)),
    f"{MOMENT}.0",
    "1.710428966E9",
    "2024-03-14T15:09:26Z",
    "2024-03-14 15:09:26",
    "2024-03-14 15:09:26.000 UTC",
    "2024-03-14T20:39:26+05:30",
    "2024-03-14 10:09:26 -0500",
    "2024/3/14 15:09:26",
    "20240314T150926Z",
    "14/03/2024 15:09:26",
    "14.03.24, 15:09:26",
    "3/14/2024 3:09:26 PM",
    "14-Mar-24 15:09:26",
    "March 14th, 2024 at 3:09:26 p.m.",
    "Thu, 14 Mar 2024 15:09:26 GMT",
    "Thu Mar 14 15:09:26 2024",
    "14/Mar/2024:16:09:26 +0100",
    "20240314 15:09:26",
    "Thu Mar 14 2024 16:09:26 GMT+0100 (Central European Standard Time)",
    "2024-03-14T16:09:26+01:00[Europe/Paris]",
    "2024-03-14 08:09:26.000 America/Los_Angeles",
    "2024-03-14 16:09:26 +0100 CET",
    "Thu Mar 14 15:09:26 +0000 2024",
    "14.03.2024 15.09.26",
    "2024年3月14日 15:09:26",
]


@pytest.mark.parametrize("spelling", [*SPELLINGS, "20240314150926", "20240314150926000"])
def test_each_spelling_is_the_same_moment(spelling):
    assert times([spelling]) == [single_time(spelling)] == [MOMENT * 10**6]


def test_spellings_may_be_mixed():
    spellings = [spelling for spelling in SPELLINGS if not spelling.startswith("3/")]
    assert set(times(spellings)) == set(times(spellings[::-1])) == {MOMENT * 10**6}


@pytest.mark.parametrize(
    "value", [20240314, "2024-03-14", "14 March 2024", date(2024, 3, 14), "3/14/2024 12:00 AM"]
)
def test_a_date_is_its_midnight(value):
    assert times([value]) == [single_time(value)] == [MOMENT // 86_400 * 86_400 * 10**6]


@pytest.mark.parametrize(
    "value", ["2024-02-30", "24-01-02", "15:09", "2024-03-14 15:09 EST", "1e300", "inf", True]
)
def test_what_is_not_clearly_a_time_is_refused(value):
    with pytest.raises(InputError, match="row 1, column 'timestamp'"):
        times([value])
    with pytest.raises(ValueError, match="--time-format"):
        single_time(value)


def test_day_or_month_first_is_never_guessed():
    with pytest.raises(
        InputError, match=r"'01/02/2024 10:00' could start with the day or the month.*--time-format"
    ):
        times(["01/02/2024 10:00"])
    with pytest.raises(InputError, match="the column has both"):
        times(["13/02/2024", "02/13/2024"])
    assert times(["01/02/2024 10:00"], time_format="%d/%m/%Y") == times(["2024-02-01 10:00"])
    assert times(["01/02/2024 10:00"], time_format="%m/%d/%Y %H:%M") == times(["2024-01-02 10:00"])


def test_a_later_batch_or_file_settles_the_order_of_day_and_month(saved, monkeypatch, tmp_path):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 1)
    saved("uid,iid,date\nu,a,01/02/2024\n", "1.csv")
    saved("uid,iid,date\nu,a,02/02/2024\nu,a,13/02/2024\n", "2.csv")
    assert read_log(tmp_path).time.tolist() == times(["2024-02-01", "2024-02-02", "2024-02-13"])


@pytest.mark.parametrize("names", ["Date,Time", "event_date,event_time"])
def test_a_date_and_a_time_of_day_are_joined(saved, names):
    assert read_log(saved(f"uid,iid,{names}\nu,a,2024-03-14,15:09:26\n")).time == [MOMENT * 10**6]


def test_small_numbers_beside_a_date_are_not_taken_for_seconds_since_1970(saved):
    path = saved("uid,iid,date,time\nu,a,2024-03-14 15:09:26,35\n")
    with pytest.raises(InputError, match="--column timestamp=date"):
        read_log(path)
    assert read_log(path, columns={"timestamp": "date"}).time == [MOMENT * 10**6]
    assert read_log(path, columns={"timestamp": "time"}).time == [35 * 10**6]


def test_the_timezone_applies_only_to_times_that_name_none():
    local = ["2024-03-14 16:09:26", "14.3.2024 16:09:26", "2024-03-14T15:09:26Z", str(MOMENT)]
    assert set(times(local, timezone="Europe/Paris")) == {MOMENT * 10**6}
    assert times([datetime(2024, 3, 14, 16, 9, 26)], timezone="Europe/Paris") == [MOMENT * 10**6]


def test_a_spreadsheets_days_are_not_taken_for_seconds():
    with pytest.raises(InputError, match="--time-format spreadsheet"):
        times([45365.5])
    assert times([45365.5], time_format="spreadsheet") == times(["2024-03-14 12:00"])


@pytest.mark.parametrize(
    ("value", "time_format", "meant"),
    [
        (1500, "ms", "1970-01-01 00:00:01.5"),
        ("1500.5", "ms", "1970-01-01 00:00:01.5005"),
        (MOMENT, "us", "1970-01-01 00:28:30.428966"),
        (45365.5, "spreadsheet", "2024-03-14 12:00"),
        ("01/02/2024", "%d/%m/%Y", "2024-02-01"),
        (24031415, "%y%m%d%H", "2024-03-14 15:00"),
        (MOMENT, "%d/%m/%Y", "2024-03-14 15:09:26"),
    ],
)
def test_a_time_format_holds_for_columns_and_single_values(value, time_format, meant):
    assert times([value], time_format=time_format) == times([meant])
    assert single_time(value, time_format=time_format) == single_time(meant)


@pytest.mark.parametrize("value", [24031415, "240314150926", 1032024, "14032024150926"])
def test_the_digits_of_a_date_are_not_taken_for_an_epoch_time(value):
    with pytest.raises(InputError, match="could be the digits of a date"):
        times([value])


def test_a_short_year_at_the_start_is_not_taken_for_the_day():
    days = ["24/03/01 10:00", "24/03/02 10:00"]
    with pytest.raises(InputError, match=r"row 1.*could start or end with the year"):
        times(days)
    assert times(days, time_format="%y/%m/%d") == times(["2024-03-01 10:00", "2024-03-02 10:00"])
    assert times(["24/03/24", "25/03/24"]) == times(["2024-03-24", "2024-03-25"])


def test_a_column_of_times_with_six_digits_has_been_rounded():
    with pytest.raises(InputError, match="has rounded"):
        times(["1.71043e+09", "1.71044e+09"])
    assert times(["1.7e+09", "1700000001"]) == [1_700_000_000_000_000, 1_700_000_001_000_000]


@pytest.mark.parametrize(
    "value",
    [
        0,
        -5,
        10,
        MOMENT + 0.25,
        MOMENT * 1000 + 1,
        MOMENT * 10**9 + 1999,
        "17.5",
        "2024-03-14T15:09:26.5+01:00",
    ],
)
def test_a_single_time_reads_as_its_column_does(value):
    assert [single_time(value)] == times([value])


@pytest.mark.parametrize(
    ("value", "first"),
    [
        ("12,65", "12"),
        ("a|b", "a"),
        ("['a', 'b']", "a"),
        (["a", "b"], "a"),
        ("Food, drink", "Food, drink"),
        ("[]", None),
    ],
)
def test_of_several_categories_the_first_counts(value, first):
    log = read_log(pl.DataFrame({"user_id": [1], "item_id": [1], "timestamp": [1], "category": [value]}))
    assert log.category.decode().item() == parse_category(value) == first


def test_a_date_that_is_held_as_midnight_is_joined_to_its_time_of_day():
    frame = pl.DataFrame({"user": [1], "item": 1, "date": datetime(1980, 1, 1), "time": "00:01:05"})
    assert read_log(frame).time.tolist() == [(3652 * 86_400 + 65) * 10**6]


def test_single_flags_and_ids():
    assert [parse_flag(value) for value in (1, 0.0, True, "No")] == [True, False, True, False]
    assert [parse_id(value) for value in (42, 42.0, "007")] == ["42", "42", "007"]
    for parse, value in [
        (parse_flag, 2),
        (parse_id, [1]),
        (parse_id, ""),
        (single_time, float("inf")),
        (single_time, True),
    ]:
        with pytest.raises(ValueError, match="is not"):
            parse(value)
