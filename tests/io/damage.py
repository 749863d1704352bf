"""Sound files of each kind that wearout reads, and random damage to them."""

import gzip
import io
from datetime import datetime

import polars as pl

JUNK = [
    *(bytes([byte]) for byte in b'",;\t\n\r\0\x7f\xff-+.:/{}[]| 09e'),
    *(b"9" * 25, b"1e999", b"null", b"[]", b"{}", b"true", b"\xef\xbb\xbf", b"\\ud800", "é".encode(), b""),
]


def damaged(content, draw):
    """With a few spans replaced by junk, by another byte, or by another part of the content."""
    content = bytearray(content)
    for _ in range(draw.randint(1, 3)):
        start, other = draw.randrange(len(content) + 1), draw.randrange(len(content) + 1)
        junk = draw.choice(
            [draw.choice(JUNK), draw.choice(JUNK), draw.randbytes(1), content[other : other + 9]]
        )
        content[start : start + draw.choice([0, len(junk), len(junk), len(junk), 12])] = junk
    return bytes(content)


def parquet(columns, **options):
    buffer = io.BytesIO()
    pl.DataFrame(columns).write_parquet(buffer, **options)
    return buffer.getvalue()


_ROWS = (
    b"user_id,item_id,timestamp,clicked,category,score\n"
    b'007,1,2024-03-01 09:15:00,0,"a,b",0.5\nu,2,2024-03-14T18:00:30Z,1,c,\n'
)
_TIMES = [datetime(2024, 3, 1), datetime(2024, 3, 2)]
_TYPED = {
    "user_id": ["a", "b"],
    "item_id": [1, 2],
    "ts": _TIMES,
    "clicked": [True, False],
    "tags": [["x"], []],
}

LOGS = {
    "csv": (_ROWS, None),
    "gzip": (gzip.compress(_ROWS, mtime=0), None),
    "times": (
        b"uid;iid;date;event;pos\n1;2.0;1700000000;view;1,5\n1;2.0;13/02/24 1:00 pm;click;2\n"
        b"1;3.0;20240314T150926+0100;view;3\n1;3.0;March 14th, 2024;view;4\n",
        None,
    ),
    "json": (b'{"user_id": 1, "item_id": "a", "ts": 1.5, "tags": ["x"], "clicked": true}\n' * 2, None),
    "parquet": (parquet(_TYPED, compression="uncompressed"), None),
    "mind": (b"1\tU1\t11/12/2019 2:14:46 PM\tN3 N4\tN1-0 N2-1\n" * 2, "mind"),
    "taobao": (b"1,2,3,pv,1511544070\n1,2,3,buy,1511544071\n", "taobao"),
    "kuairand": (b"user_id,video_id,time_ms,is_click,play_time_ms\n0,5,1650000000000,1,900\n", "kuairand"),
    "recbole": (b"user_id:token\titem_id:token\ttimestamp:float\tclass:token_seq\n1\t2\t3\ta b\n", "recbole"),
    "ebnerd": (
        parquet(
            {"user_id": [5, 6], "impression_time": _TIMES}
            | {"article_ids_inview": [[1, 2], [3]], "article_ids_clicked": [[2], []]},
            compression="uncompressed",
        ),
        "ebnerd",
    ),
    "metarank": (
        b'{"event":"item","item":"a","timestamp":"1","fields":[{"name":"genres","value":["x"]}]}\n'
        b'{"event":"ranking","id":"r","user":"u","timestamp":"2","items":[{"id":"a"}]}\n'
        b'{"event":"interaction","ranking":"r","user":"u","item":"a","type":"click","timestamp":"3"}\n',
        "metarank",
    ),
}
"""Each kind's content and `--format`."""
ITEMS = b'id;genres;published;price\n1;"x|y";2024-02-03;1,5\n2;z;14.02.2024;2\n'
