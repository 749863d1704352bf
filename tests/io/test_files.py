"""Files as people really save them."""

import bz2
import gzip
import lzma

import polars as pl
import pytest

from wearout import InputError
from wearout.io.read import read_candidates, read_log
from wearout.io.sources import text
from wearout.io.tables import log_frame

CLEAN = (
    "user_id,item_id,timestamp,clicked,category,base_score,title\n"
    "007,1,2024-03-01 09:15:00,0,Café,0.25,one\n"
    "ann,2,2024-03-14 18:00:30,1,Müsli,1234.5,two\n"
    "NA,3,2024-04-02 23:59:59,0,Sport,,three\n"
)
SEMICOLONS = CLEAN.replace(",", ";")
SPELLINGS = {
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands": SEMICOLONS.replace("0.25", "0,25").replace("1234.5", "1.234,5"),
    "padded": CLEAN.replace(",", " , "),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "title rows": 'sep=;\nReport "March, 2024\n;;\n' + SEMICOLONS,
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,,\n  \n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 1).replace("one\n", "one\r").rstrip(),
    "trailing separators": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "quoted newlines": CLEAN.replace("one", '"o\n\n""n"",\ne"').replace("three", '"th\nree"'),
    "a quote never closed": CLEAN.replace(",", "\t").replace("one", '"one'),
    "stray quotes": CLEAN.replace("one", '"one').replace("three", 'three 12"'),
    "joined files": CLEAN + "\ufeff" + CLEAN + CLEAN,
    "joined to another export": CLEAN + '"USER_ID","item_id","timestamp",clicked,category,base_score,title\n',
    "joined, with an index": "".join(f"{row or ''},{line}\n" for row, line in enumerate(CLEAN.splitlines()))
    * 2,
    "totals": CLEAN + "Total,,,1,,1234.75,\n",
    "commas in a name": SEMICOLONS.replace("title", "title, short, a, b, c, d, e, f"),
    "a wrapped name": CLEAN.replace("title", '"short\ntitle"'),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "bzip2": bz2.compress(CLEAN.encode(), 1),
    "upper case": CLEAN.replace("user_id,item_id", "USER_ID,Item Id").replace(",1,M", ",TRUE,M"),
    "xz": lzma.compress(CLEAN.encode()),
    "backslash quotes": CLEAN.replace("one", r'"{\"a\": \"b\", \"c\": 1}"').replace("two", r'"12\""'),
    "padded quotes": "".join('"' + line.replace(",", '" , "') + '" \n' for line in CLEAN.splitlines()),
    "gzip": gzip.compress(CLEAN.encode()),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
}


@pytest.mark.parametrize("chunk", [1, 1 << 20])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_reads_as_the_clean_one_wherever_batches_end(saved, monkeypatch, spelling, chunk):
    clean = log_frame(read_log(saved(CLEAN, "clean.csv")))
    assert sorted(clean["category"]) == ["Café", "Müsli", "Sport"]
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", chunk)
    assert log_frame(read_log(saved(SPELLINGS[spelling]))).equals(clean)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_side_tables_and_candidates_read_the_same_way(saved, spelling):
    path = saved(SPELLINGS[spelling])
    candidates, _ = read_candidates(path)
    assert set(candidates.category.decode()) == {"Café", "Müsli", "Sport"}
    log = read_log(pl.DataFrame({"user_id": [1], "item_id": [2], "timestamp": [1]}), items=path)
    assert log.category.decode().to_list() == ["Müsli"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(CLEAN.encode())[:-20], "cut short"),
        ("uid,iid,ts\n" + "u,a,1700000001\n" * 5 + "u,a,17000", "line 7: it seems cut short"),
        (b"PAR1 and no more", "cut short"),
        (b"PK\x03\x04", "cut short"),
        ('{"uid": 1, "iid": 1, "ts": 1e999}', "damaged"),
        (bytes(range(256)), "is not text"),
        (CLEAN.replace("0.25", "0,25"), "line 2: .* has 8 cells, not 7"),
        (CLEAN[:-20], "line 4: .* has 3 cells"),
        (
            SEMICOLONS.replace("0.25", "1,250").replace("1234.5", "7"),
            "'1,250' could hold",
        ),
        (CLEAN.partition("\n")[2], "no column for user_id"),
        ('{"user_id": 1, "item_id": 1, "ts": 1}\n\n{"user_id": 1, "it', "line 3: .* not one JSON object"),
    ],
)
def test_a_damaged_or_unclear_file_gets_a_message_that_names_the_cause(saved, content, message):
    with pytest.raises(InputError, match=message):
        read_log(saved(content))


def test_sparks_backslashes_are_undone_only_where_they_escape(saved):
    path = saved("uid,iid,ts,note\n" + r'C:\x,"say \"a, b\" \\",1,\N' + '\nu,"C:\\",2,"a""b"\n')
    assert read_candidates(path)[1].rows() == [("C:\\x", 'say "a, b" \\', 1, "\\N"), ("u", "C:\\", 2, 'a"b')]


def test_a_file_that_a_browser_unpacked_is_read_by_its_content(saved):
    assert len(read_log(saved(CLEAN, "log.csv.gz"))) == 3


def test_json_objects_may_be_joined_on_a_line(saved, rows_of):
    events = [f'{{"uid": "}}{{", "iid": {item}, "ts": 1}}' for item in range(3)]
    assert rows_of(saved("".join(events[:2]) + "\n" + events[2], "stream-1"), "user_id", "item_id") == [
        ("}{", item) for item in range(3)
    ]
    with pytest.raises(InputError, match=r"line 2: .* not one JSON object"):
        read_log(saved(events[0] + "\n" + "".join(events)[:-3], "stream-2"))


def test_a_wrong_encoding_is_named(saved):
    with pytest.raises(InputError, match="--encoding"):
        read_log(saved(CLEAN.encode("cp1252")), encoding="utf-8")


def test_json_lines_may_mix_types_and_add_keys_late(saved, rows_of):
    lines = (
        '{"user_id": 42, "item_id": "007", "ts": 1, "clicked": 0, "score": NaN, "x": [1]}\n'
        '{"user_id": "42", "item_id": 7, "ts": "1970-01-01T00:00:02Z", "clicked": true, '
        '"x": {}, "genres": ["é", "b"]}'
    )
    rows = rows_of(saved(lines, "log.jsonl"), "user_id", "item_id", "timestamp", "clicked", "category")
    assert rows == [(42, "007", 1, 0, None), (42, "7", 2, 1, "é")]


def test_a_key_that_only_a_late_json_line_has_is_found(saved):
    lines = [f'{{"uid": 1, "iid": "a\\"", "ts": {time}}}' for time in range(150)]
    log = read_log(saved("\n".join([*lines, '{"uid": 1, "iid": 2, "ts": 1, "click_time": 5}']), "log.jsonl"))
    assert (log.layout, len(log), log.clicked.sum()) == ("rows", 151, 1)


def test_a_long_stretch_of_ascii_is_utf_8(saved):
    rows = "".join(f"member-{row},story-{row % 97},{row},Top stories\n" for row in range(40_000))
    log = read_log(saved(f"user_id,item_id,ts,topic\n{rows}u,a,1,Café\n"))
    assert (set(log.category.vocabulary.names), log.reading.notes) == ({"Top stories", "Café"}, ())


def test_joined_files_with_columns_in_another_order_are_never_skipped_over(saved):
    with pytest.raises(InputError, match=r"line 3: the header comes again.*another order"):
        read_log(saved("uid,iid,ts\nu,a,1\niid,uid,ts\na,u,2\n"), skip_bad_rows=True)


HEADER = "user_id,item_id,timestamp,note\n"
LIMITS = {
    "columns": (2000, lambda n: f"uid,iid,ts{',x' * (n - 3)}\n1{',1' * (n - 1)}\n", "over 2,000 columns"),
    "keys": (
        2000,
        lambda n: '{"uid":1,"iid":1,"ts":1' + "".join(f',"{key}":1' for key in range(n - 3)) + "}",
        "over 2,000 columns",
    ),
    "lines a row": (1000, lambda n: HEADER + '1,2,3,"' + ("x" * 200 + "\n") * (n - 1) + 'x"', "1,000 lines"),
    "header's line": (200, lambda n: "\n" * (n - 1) + HEADER + "1,2,3,x", "first 200 lines"),
    "characters": (300_000, lambda n: HEADER + "1,2,3," + "x" * (n - 6) + "\n", "a line of over"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_each_limit_can_be_reached_but_not_passed(saved, monkeypatch, name):
    monkeypatch.setattr(text, "LONGEST_LINE", 300_000)
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 100_000)
    limit, content, message = LIMITS[name]
    assert len(read_log(saved(content(limit)))) == 1
    with pytest.raises(InputError, match=message):
        read_log(saved(content(limit + 1)))


def test_deep_json_under_a_key_that_is_not_read_does_no_harm(saved):
    assert len(read_log(saved('{"uid":1,"iid":1,"ts":1,"x":' + '{"a":' * 500 + "1" + "}" * 501))) == 1


def scores_and_dwell(rows):
    lines = (f"u;a;{1_710_000_000 + number};1;{row}\n" for number, row in enumerate(rows.split()))
    return "user;item;ts;click;score;dwell\n" + "".join(lines)


@pytest.mark.parametrize("chunk", [1, 1000])
@pytest.mark.parametrize(
    ("rows", "dwell"),
    [
        ("1;1.250 1;2.375", [1.25, 2.375]),
        ("1;1.125 1;2", [1.125, 2]),
        ("1;1.250 1;850 1;0.125", [1.25, 850, 0.125]),
        ("0,5;1.250 0,5;1.5", [1.25, 1.5]),
        ("1;1.250 1;2.375,5", [1250, 2375.5]),
        ("1;1.250 1;850", None),
        ("1;1.125 0,5;2.375", None),
    ],
)
def test_a_point_between_thousands_is_never_taken_for_a_decimal_one(saved, monkeypatch, chunk, rows, dwell):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", chunk)
    path = saved(scores_and_dwell(rows))
    if dwell is None:
        with pytest.raises(InputError, match=r"line 2, column 'dwell': '1\....' could hold a decimal point"):
            read_log(path)
    else:
        assert read_log(path).dwell.tolist() == dwell
