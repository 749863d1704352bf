from pathlib import Path

from wearout.data.schema import SCHEMA
from wearout.io.columns import normal


def docs_table():
    """The table of columns in docs/input.md. After a change, paste what the failing test prints."""
    lines = ["| column | holds | meaning | also found as |", "|---|---|---|---|"]
    for name, column in SCHEMA.items():
        aliases, weak = (
            ", ".join(f"`{alias}`" for alias in names.split())
            for names in (column.aliases, column.weak_aliases)
        )
        found_as = aliases + (f"; failing those, {weak}" if weak else "")
        holds = "label" if column.kind == "category" else column.kind
        lines.append(
            f"| `{name}` | {holds} | {'Required. ' * column.required}{column.meaning} | {found_as} |"
        )
    return "\n".join(lines) + "\n"


def test_the_docs_list_every_column():
    print(docs_table())
    assert docs_table() in (Path(__file__).parents[2] / "docs/input.md").read_text("utf-8")


def test_no_name_could_mean_two_columns():
    names = [
        normal(name)
        for column in SCHEMA.values()
        for name in f"{column.name} {column.aliases} {column.weak_aliases}".split()
    ]
    assert len(names) == len(set(names))
