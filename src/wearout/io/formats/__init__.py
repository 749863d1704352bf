"""Public data sets' formats. A new one is a file here and a line in `FORMATS`."""

from wearout.errors import InputError
from wearout.io.formats import ebnerd, kuairand, metarank, mind, personalize, recbole, taobao
from wearout.io.formats.format import Format

FORMATS = {
    "kuairand": kuairand.FORMAT,
    "metarank": metarank.FORMAT,
    "mind": mind.FORMAT,
    "ebnerd": ebnerd.FORMAT,
    "taobao": taobao.FORMAT,
    "recbole": recbole.FORMAT,
    "personalize": personalize.FORMAT,
}


def find_format(name: str | None) -> Format:
    if name is None:
        return Format()
    key = name.lower().replace("-", "")
    if key not in FORMATS:
        raise InputError(f"--format takes {', '.join(FORMATS)}, not '{name}'. Other files need none.")
    return FORMATS[key]
