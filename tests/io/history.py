"""Reading a source as the history that candidates are ranked against."""

from contextlib import closing

from wearout.execution.budget import RANKING
from wearout.execution.local.workspace import Source, Workspace
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions


def read_history(source, **options):
    with closing(Workspace(Resources())) as space:
        (history,) = space.read(RANKING, Source(source, ReadOptions(**options), "history"))
    return history.outline
