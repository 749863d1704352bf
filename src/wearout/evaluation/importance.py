"""Which features a tree model's ranking rests on."""

import numpy as np

from wearout.evaluation.evaluators import Evaluator, ShownEvaluator
from wearout.rankers.trees.base import Trees

_ROWS = 20_000


def importance(ranker: Trees, exam: Evaluator) -> dict[str, float]:
    """Each feature's share of how much the scores move when one feature is shuffled, largest first.

    On lists, only moves within a list count: what raises all of a list's scores orders nothing.
    """
    listwise = isinstance(exam, ShownEvaluator) and exam.listwise
    offsets = exam.log.list_offsets(exam.rows) if listwise else np.arange(len(exam.rows) + 1)
    sizes = np.diff(offsets)
    taken = np.arange(len(sizes)) % (len(exam.rows) // _ROWS + 1) == 0
    rows, sizes = exam.rows[np.repeat(taken, sizes)], sizes[taken]
    starts, owner = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)

    # A list takes all its values from one other list, so that a user's own feature stays level within it.
    random = np.random.default_rng(0)
    donor, turn = random.permutation(len(sizes)), random.integers(2**31, size=len(sizes))
    donors = starts[donor][owner] + (np.arange(len(rows)) + turn[owner]) % sizes[donor][owner]

    moves = {}
    for name, move in ranker.permutation_changes(exam.history.own(rows), donors):
        level = (np.add.reduceat(move, starts) / sizes)[owner] if listwise else 0
        moves[name] = float(np.square(move - level).sum().round(12))
    total = sum(moves.values())
    return {name: moves[name] / total for name in sorted(moves, key=lambda name: -moves[name]) if moves[name]}
