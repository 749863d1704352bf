import io
import sys

from wearout.cli.printing import print_table, tolerate_narrow_encodings
from wearout.evaluation.results import ResultsTable
from wearout.report.wording import signed


def test_a_table_wider_than_the_terminal_goes_on_below_with_every_cell_whole(monkeypatch, capsys):
    cells = [f"0.{number}000" for number in range(9)]
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_table(ResultsTable("Rankers", ("Model", *"ABCDEFGHI"), (("far", *cells),)))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 40
    assert [cell for line in lines if line.startswith("far") for cell in line.split()[1:]] == cells


def test_an_encoding_without_a_minus_sign_keeps_the_sign_and_the_names(monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", output)
    tolerate_narrow_encodings()
    print(signed(-0.25), "é日", end="", flush=True)
    assert output.buffer.getvalue().decode("cp1252") == "-25% é\\u65e5"
