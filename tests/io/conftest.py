import pytest

from wearout.io.read import read_log
from wearout.io.tables import log_frame


@pytest.fixture
def saved(tmp_path):
    """Saves text or bytes, and returns the path."""

    def save(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def rows_of():
    """Reads a log, and returns the named columns as rows in the input's order, with times in seconds."""

    def rows(source, *names, **options):
        log = read_log(source, **options)
        frame = log_frame(log)[log.source_row.argsort()]
        columns = [
            frame[name].dt.epoch("us") / 1e6 if frame[name].dtype.is_temporal() else frame[name]
            for name in names
        ]
        return columns[0].to_list() if len(names) == 1 else list(zip(*columns, strict=True))

    return rows
