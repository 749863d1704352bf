"""Scoring a batch with a network's ONNX graphs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from wearout.data.log import run_offsets
from wearout.features.batch import Batch
from wearout.features.windows import Moments, cut_windows
from wearout.rankers.neural.inference.tables import Tables, rows_of
from wearout.runtime.threads import in_threads

SCORES, QUERIES = "scores", "queries"
"""The names of the graphs."""

_CALL = 256
"""The most candidates, or histories, in one call of a graph: few enough to stay in cache."""


class Graph:
    """One ONNX graph. A call runs on the caller's thread alone, and several may run at once."""

    def __init__(self, model: bytes):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # It would keep a plan for every shape that it meets.
        self.model = model
        self.session = onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=0
        )
        shapes = {given.name: given.shape for given in self.session.get_inputs()}
        self.inputs = frozenset(shapes)
        self.outputs = [output.name for output in self.session.get_outputs()]
        self.any_length = any("slots" in shape for shape in shapes.values())

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        found = self.session.run(self.outputs, {name: inputs[name] for name in self.inputs})
        return dict(zip(self.outputs, found, strict=True))


@dataclass(frozen=True, eq=False)
class Scorer:
    graphs: dict[str, Graph]
    tables: Tables
    history_length: int
    clicks_only: bool
    retention: int | None

    def outputs(self, batch: Batch) -> dict[str, np.ndarray]:
        """The graph's outputs and `log_rate`, each with a row for each candidate. The batch is not empty."""
        graph, moments = self.graphs[SCORES], Moments.of(batch, self.retention)

        def run(call: tuple[np.ndarray | slice, np.ndarray]) -> dict[str, np.ndarray]:
            inputs = self.inputs(graph, batch, moments, *call)
            found = graph.run(inputs) | {"log_rate": self.tables.log_rate[inputs["candidate_row"]]}
            return {name: values.reshape(-1, *values.shape[2:]) for name, values in found.items()}

        if len(moments) == 1 and len(batch) <= _CALL:  # A live request.
            return run((slice(None), np.arange(len(batch))[None]))
        calls = list(self._calls(moments))
        parts = in_threads(run, calls) if len(moments) > 1 else [run(call) for call in calls]
        order = np.empty(len(batch), np.int64)
        places = np.concatenate([rows.ravel() for _, rows in calls])
        order[places] = np.arange(len(places))
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    def queries(self, batch: Batch) -> np.ndarray:
        """float32 [candidates, K, d]: the queries of each candidate's history. The batch is not empty."""
        graph, moments = self.graphs[QUERIES], Moments.of(batch, self.retention)

        def run(first: int) -> np.ndarray:
            which = slice(first, first + _CALL)
            rows = moments.offsets[:-1][which, None]
            return graph.run(self.inputs(graph, batch, moments, which, rows))["queries"]

        found = np.concatenate(in_threads(run, range(0, len(moments), _CALL)))
        return np.repeat(found, np.diff(moments.offsets), axis=0)

    def inputs(
        self, graph: Graph, batch: Batch, moments: Moments, which: np.ndarray | slice, rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        """What a graph takes for some moments, and their candidates `rows` [moments, C]."""
        past, candidates, tables = batch.past, batch.candidates, self.tables
        windows = cut_windows(
            *(past.time, past.click_time, past.shown),
            *(moments.start[which], moments.stop[which], moments.time[which]),
            self.history_length,
            clicks_only=self.clicks_only,
            trim=graph.any_length,
        )
        event, slots = windows.event, windows.event.shape[1]
        mask = event >= 0
        past_keys = (past.item[event], past.category[event]) if len(past.time) else (event, event)
        key = np.concatenate((past_keys[0], candidates.item[rows]), axis=1)
        category = np.concatenate((past_keys[1], candidates.category[rows]), axis=1)
        vectors, item_row, category = tables.look_up(key, category)
        vectors[:, :slots][~mask] = 0
        inputs = {"mask": mask, "clicked": windows.clicked, "age": windows.age}
        for name, values in (("vectors", vectors), ("key", key), ("category", category), ("row", item_row)):
            inputs[name], inputs[f"candidate_{name}"] = values[:, :slots], values[:, slots:]
        if "user" in graph.inputs:
            inputs["user"] = tables.users[rows_of(tables.user_keys, batch.users[moments.user[which]])]
        return inputs

    def _calls(self, moments: Moments) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Moments with as many candidates, and histories of like length, and those candidates' rows."""
        counts = np.diff(moments.offsets)
        pieces = -(-counts // _CALL)
        moment = np.repeat(np.arange(len(moments)), pieces)
        skipped = (np.arange(len(moment)) - (np.cumsum(pieces) - pieces)[moment]) * _CALL
        first, size = moments.offsets[moment] + skipped, np.minimum(counts[moment] - skipped, _CALL)
        order = np.lexsort((np.minimum(moments.stop - moments.start, self.history_length)[moment], size))
        for start, stop in pairwise(run_offsets(size[order]).tolist()):
            columns = np.arange(size[order[start]])
            together = _CALL // len(columns)
            for place in range(start, stop, together):
                chosen = order[place : min(place + together, stop)]
                yield moment[chosen], first[chosen, None] + columns
