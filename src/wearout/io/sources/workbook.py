"""Excel and OpenDocument workbooks. Each sheet is read as CSV, so titles and totals are handled alike."""

import csv
import io
from functools import partial

from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

from wearout.io.sources.delimited import HeaderScore, open_delimited
from wearout.io.sources.files import DataFile
from wearout.io.sources.table import Table, quoted
from wearout.io.sources.text import TextFile


def open_workbook(file: DataFile, score: HeaderScore) -> list[Table]:
    """A table for each visible sheet that names as many of the required columns as any does."""
    tables = []
    with file.open() as stream, CalamineWorkbook.from_filelike(io.BytesIO(stream.read())) as workbook:
        for sheet in workbook.sheets_metadata:
            if sheet.visible == SheetVisibleEnum.Visible:
                cells = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
                rows = cells.to_python(skip_empty_area=False, preserve_errors=True)
                text = io.StringIO()
                csv.writer(text).writerows(map(_as_shown, row) for row in rows)
                name = f"{file}, sheet {quoted(sheet.name)}"
                content = partial(io.BytesIO, text.getvalue().encode())
                tables.append(open_delimited(TextFile(name, content, "utf-8"), ",", score))
    best = max((score(table.columns) for table in tables), default=0)
    return [table for table in tables if score(table.columns) == best]


def _as_shown(value: object) -> object:
    """Whole numbers lose their `.0`, unless too large to be exact: those stay floats, and are no ids."""
    if isinstance(value, CellError):
        return value.value
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
