import sys

from wearout.cli.printing import print_table
from wearout.evaluation.results import ResultsTable


def test_a_table_wider_than_the_terminal_goes_on_below_with_every_cell_whole(monkeypatch, capsys):
    cells = [f"0.{number}000" for number in range(9)]
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_table(ResultsTable("Rankers", ("Model", *"ABCDEFGHI"), (("far", *cells),)))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 40
    assert [cell for line in lines if line.startswith("far") for cell in line.split()[1:]] == cells
