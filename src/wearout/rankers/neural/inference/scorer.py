"""Scoring a batch with a network's ONNX graphs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from wearout.data.log import run_offsets
from wearout.features.batch import Batch
from wearout.features.windows import HistoryRanges, cut_windows
from wearout.rankers.neural.inference.tables import EmbeddingTables, rows_of
from wearout.rankers.neural.side_inputs import SideInputs
from wearout.runtime.threads import in_threads

SCORES, QUERIES = "scores", "queries"
"""The names of a network's graphs. The second exists only if the network can retrieve."""

_CALL_SIZE = 256
"""The most candidates, or histories, in one call of a graph. Larger calls fall out of the CPU's cache."""


class OnnxGraph:
    """One ONNX graph. A call runs on the caller's thread alone, and several may run at once."""

    def __init__(self, model: bytes):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # It would cache a memory plan for every input shape.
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
    """Cuts the histories of a batch, looks up their embeddings, and runs a network's graphs on them."""

    graphs: dict[str, OnnxGraph]
    tables: EmbeddingTables
    history_length: int
    clicks_only: bool
    retention: int | None
    side_inputs: SideInputs

    def outputs(self, batch: Batch) -> dict[str, np.ndarray]:
        """The graph's outputs and `log_rate`, each with a row per candidate. The batch must not be empty."""
        graph, histories = self.graphs[SCORES], HistoryRanges.of(batch, self.retention)

        def run(call: tuple[np.ndarray | slice, np.ndarray]) -> dict[str, np.ndarray]:
            inputs = self.inputs(graph, batch, histories, *call)
            found = graph.run(inputs) | {"log_rate": self.tables.log_rate[inputs["candidate_row"]]}
            return {name: values.reshape(-1, *values.shape[2:]) for name, values in found.items()}

        if len(histories) == 1 and len(batch) <= _CALL_SIZE:  # The fast path for a live request.
            return run((slice(None), np.arange(len(batch))[None]))
        calls = list(self._calls(histories))
        parts = in_threads(run, calls) if len(histories) > 1 else [run(call) for call in calls]
        order = np.empty(len(batch), np.int64)
        places = np.concatenate([rows.ravel() for _, rows in calls])
        order[places] = np.arange(len(places))
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    def queries(self, batch: Batch) -> np.ndarray:
        """float32 [candidates, K, d]: each candidate's history's queries. The batch must not be empty."""
        graph, histories = self.graphs[QUERIES], HistoryRanges.of(batch, self.retention)

        def run(first: int) -> np.ndarray:
            which = slice(first, first + _CALL_SIZE)
            rows = histories.offsets[:-1][which, None]
            return graph.run(self.inputs(graph, batch, histories, which, rows))["queries"]

        found = np.concatenate(in_threads(run, range(0, len(histories), _CALL_SIZE)))
        return np.repeat(found, np.diff(histories.offsets), axis=0)

    def inputs(
        self,
        graph: OnnxGraph,
        batch: Batch,
        histories: HistoryRanges,
        which: np.ndarray | slice,
        rows: np.ndarray,
    ) -> dict[str, np.ndarray]:
        """A graph's inputs for the histories `which`, whose candidates are the batch's `rows` [B, C]."""
        past, candidates, tables = batch.past, batch.candidates, self.tables
        windows = cut_windows(
            *(past.time, past.click_time, past.shown),
            *(histories.start[which], histories.stop[which], histories.time[which]),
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
        if "content" in graph.inputs:
            content = self.side_inputs.content(batch.embeddings, key)
            inputs["content"], inputs["candidate_content"] = content[:, :slots], content[:, slots:]
        if "candidate_context" in graph.inputs:
            context = self.side_inputs.context(candidates[rows.ravel()])
            inputs["candidate_context"] = context.reshape(*rows.shape, -1)
        if "user" in graph.inputs:
            inputs["user"] = tables.users[rows_of(tables.user_keys, batch.users[histories.user[which]])]
        return inputs

    def _calls(self, histories: HistoryRanges) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Split a batch into calls of the graph, each as its histories [B] and their candidates' rows [B, C].

        The histories of a call have equally many candidates, and similar lengths so that little is padding. A
        history with more than `_CALL_SIZE` candidates is split into several pieces.
        """
        counts = np.diff(histories.offsets)
        pieces = -(-counts // _CALL_SIZE)
        history = np.repeat(np.arange(len(histories)), pieces)
        skipped = (np.arange(len(history)) - (np.cumsum(pieces) - pieces)[history]) * _CALL_SIZE
        first, size = histories.offsets[history] + skipped, np.minimum(counts[history] - skipped, _CALL_SIZE)
        order = np.lexsort((np.minimum(histories.stop - histories.start, self.history_length)[history], size))
        for start, stop in pairwise(run_offsets(size[order]).tolist()):
            columns = np.arange(size[order[start]])
            together = _CALL_SIZE // len(columns)
            for place in range(start, stop, together):
                chosen = order[place : min(place + together, stop)]
                yield history[chosen], first[chosen, None] + columns
