"""The `Ranker` that wraps a network: it fits, saves, loads and scores one. It does not import PyTorch."""

import json
import sys
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from wearout.data.labels import NO_KEY
from wearout.data.log import Log
from wearout.errors import NEURAL_MODULES, require_extra
from wearout.features.batch import Batch, Candidates, ItemVectors
from wearout.io.sources.parquet import read_whole
from wearout.rankers.base import FitCosts, Ranker, Retriever, Training
from wearout.rankers.neural.inference.scorer import QUERIES, OnnxGraph, Scorer
from wearout.rankers.neural.inference.tables import UNKNOWN, EmbeddingTables, rows_of
from wearout.rankers.neural.settings import FrecPlusSettings, FrecSettings, NetworkSettings
from wearout.rankers.neural.side_inputs import NO_SIDE_INPUTS, SideInputs, usable_segments
from wearout.rankers.neural.training.corpus import ROW, Corpus, CorpusVocabulary
from wearout.rankers.neural.training.process import Epoch, TrainingJob, Weights, run_job
from wearout.rankers.neural.training.streaming import corpus_for
from wearout.runtime.progress import notes, task

_TABLES, _ITEM_IDS, _SIDE_INPUTS = "tables.safetensors", "item_ids.parquet", "side_inputs.safetensors"
_EPOCHS, _WEIGHTS = "epochs.json", "warm-start.npz"
_EMBEDDINGS = ("items", "categories", "users")
_CONTENT_LAYER = "content.weight"


class NeuralRanker(Ranker):
    """A ranker backed by a network. A subclass sets `network`, and `settings_type` if it adds settings."""

    network: ClassVar[str]
    """The import path of its `Network` class, as `module:Name`. Only training imports it."""
    settings_type: ClassVar[type[NetworkSettings]] = NetworkSettings
    needs_non_clicks = False
    settings: NetworkSettings

    def __init__(
        self,
        settings: NetworkSettings,
        inputs: frozenset[str],
        graphs: dict[str, bytes],
        tables: EmbeddingTables,
        item_ids: pl.Series,
        *,
        impressions: bool,
        dot_product: bool,
        side_inputs: SideInputs = NO_SIDE_INPUTS,
    ):
        super().__init__(settings, inputs)
        self.tables, self.side_inputs = tables, side_inputs
        self.item_ids = item_ids
        """The original ids of the items that have embeddings, in the order of `tables.item_keys`."""
        self.impressions = impressions
        self.dot_product = dot_product
        """Whether dot products with the network's queries order items exactly as its scores do."""
        self.epochs: list[Epoch] = []
        """Each epoch's loss and validation score. Like the next two, it is not part of a saved model."""
        self.peak_memory: int | None = None
        self.weights: Weights = {}
        clicks_only = not impressions or settings.history == "clicks"
        sessions = {name: OnnxGraph(model) for name, model in graphs.items()}
        self.scorer = Scorer(sessions, tables, settings.history_length, clicks_only, self.memory, side_inputs)

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        return log.columns & {"category"}

    @classmethod
    def check(cls, log: Log) -> None:
        require_extra("neural", f"Training '{cls.name}'", *NEURAL_MODULES)
        super().check(log)

    @classmethod
    def fit_side_inputs(cls, training: Training, settings: Any) -> SideInputs:
        """The encoding of what the network reads besides ids and times. By default that is nothing."""
        return NO_SIDE_INPUTS

    @classmethod
    def fit(cls, training: Training, settings: NetworkSettings) -> Self:
        cls.check(training.log)
        side_inputs = cls.fit_side_inputs(training, settings)
        with corpus_for(training, settings, side_inputs) as (corpus, vocabulary):
            return cls._fit(training, settings, corpus, vocabulary, side_inputs, {})

    def refit(self, training: Training) -> Self:
        """Train one more epoch over all rows, validation included. Without usable weights, fit anew."""
        self.check(training.log)
        whole = training.without_validation()
        side_inputs = self.side_inputs  # The weights were learned for this encoding.
        columns = self.fit_side_inputs(training, self.settings).columns
        with corpus_for(whole, self.settings, side_inputs) as (corpus, vocabulary):
            inputs = columns | ({"category"} if corpus.category_row.any() else set())
            if self.weights and corpus.impressions == self.impressions and inputs == self.inputs:
                start = self._warm_start(corpus, vocabulary)
                return self._fit(whole, self.settings, corpus, vocabulary, side_inputs, start)
        return self.fit(training, self.settings)

    def _warm_start(self, corpus: Corpus, vocabulary: CorpusVocabulary) -> Weights:
        """The weights, with embedding rows rearranged for `corpus`. New ids start from the unknown row."""
        weights, tables = dict(self.weights), self.tables
        old_keys = tables.item_keys, tables.category_keys, tables.user_keys
        for name, old, new in zip(_EMBEDDINGS, old_keys, _known_keys(corpus, vocabulary), strict=True):
            if len(old):
                rows = np.append(UNKNOWN, rows_of(old, new))
                weights[f"embeddings.{name}"] = getattr(tables, name)[rows]
        return weights

    @classmethod
    def _fit(
        cls,
        training: Training,
        settings: NetworkSettings,
        corpus: Corpus,
        vocabulary: CorpusVocabulary,
        side_inputs: SideInputs,
        start: Weights,
    ) -> Self:
        job = TrainingJob(
            network=cls.network,
            settings_type=f"{cls.settings_type.__module__}:{cls.settings_type.__name__}",
            settings=settings.model_dump(mode="json") | ({"epochs": 1} if start else {}),
            seed=training.seed,
            checkpoints=None if training.checkpoints is None else str(training.checkpoints),
            deadline=training.deadline,
        )
        with task(f"Training {cls.name}", 1) as advance:
            shown = 0.0

            def report(done: float, note: str | None) -> None:
                nonlocal shown
                advance(done - shown)
                shown = done
                if note:
                    notes.info("%s: %s", cls.name, note)

            fitted = run_job(job, corpus, start, report)
        tables = _tables(vocabulary, corpus, settings, fitted.weights)
        ranker = cls(
            settings,
            side_inputs.columns | ({"category"} if len(tables.category_keys) else set()),
            fitted.graphs,
            tables,
            vocabulary.item_ids.filter(corpus.item_row > 0),
            impressions=corpus.impressions,
            dot_product=fitted.dot_product,
            side_inputs=side_inputs,
        )
        ranker.epochs, ranker.weights = fitted.epochs, fitted.weights
        # With PyTorch imported, training ran in this process, whose peak includes all its other work.
        ranker.peak_memory = None if "torch" in sys.modules else fitted.peak_memory
        return ranker

    @property
    def fit_costs(self) -> FitCosts:
        return FitCosts(tuple(epoch.seconds for epoch in self.epochs), self.peak_memory)

    @property
    def clicks_only(self) -> bool:
        return not self.impressions

    @property
    def memory(self) -> int | None:
        return self.settings.retention if self.impressions else None

    def score(self, batch: Batch) -> np.ndarray:
        if not len(batch):
            return np.empty(0)
        outputs = self.scorer.outputs(batch)
        return outputs["score"] + outputs["log_rate"]

    def uncorrected_score(self, batch: Batch) -> np.ndarray:
        """The score without the popularity correction, for tests against negatives drawn by popularity."""
        return self.scorer.outputs(batch)["score"].astype(np.float64) if len(batch) else np.empty(0)

    def click_probability(self, scores: np.ndarray) -> np.ndarray | None:
        return (1 + np.tanh(scores / 2)) / 2 if self.impressions else None

    def explain(self, batch: Batch) -> dict[str, np.ndarray]:
        """Its extra outputs, with a column per element of a vector, and any popularity correction."""
        outputs = self.scorer.outputs(batch) if len(batch) else {}
        explained: dict[str, np.ndarray] = {}
        for name, values in outputs.items():
            if name == "log_rate":
                explained |= {"popularity_correction": values} if self.tables.log_rate[0] else {}
            elif values.ndim > 1:
                explained |= {f"{name}_{k + 1}": column for k, column in enumerate(values.T)}
            elif name != "score":
                explained[name] = values
        return {name: values.astype(np.float64) for name, values in explained.items()}

    @property
    def retrieves(self) -> bool:
        """Whether `scorer.queries` can narrow down a catalogue."""
        return QUERIES in self.scorer.graphs

    @property
    def retriever(self) -> Retriever | None:
        return _EmbeddingRetriever(self.scorer, self.tables, self.dot_product) if self.retrieves else None

    @property
    def known_items(self) -> pl.Series:
        return self.item_ids

    def score_cache_key(self) -> tuple[np.ndarray, ...]:
        return tuple(self.weights.values())

    def save_training_state(self, folder: Path) -> None:
        costs = {"epochs": [asdict(epoch) for epoch in self.epochs], "peak_memory": self.peak_memory}
        (folder / _EPOCHS).write_text(json.dumps(costs), encoding="utf-8")
        np.savez(folder / _WEIGHTS, allow_pickle=False, **self.weights)

    def load_training_state(self, folder: Path) -> None:
        costs = json.loads((folder / _EPOCHS).read_bytes())
        self.epochs, self.peak_memory = [Epoch(**epoch) for epoch in costs["epochs"]], costs["peak_memory"]
        with np.load(folder / _WEIGHTS, allow_pickle=False) as weights:
            self.weights = dict(weights)

    def save(self, folder: Path) -> dict[str, Any]:
        from safetensors.numpy import save_file

        for name, graph in self.scorer.graphs.items():
            (folder / f"{name}.onnx").write_bytes(graph.model)
        save_file(
            {column.name: getattr(self.tables, column.name) for column in fields(EmbeddingTables)},
            folder / _TABLES,
        )
        self.item_ids.to_frame("item_id").write_parquet(folder / _ITEM_IDS)
        (folder / _TABLES).chmod((folder / _ITEM_IDS).stat().st_mode)  # safetensors ignores the umask.
        if self.side_inputs.columns:
            self.side_inputs.save(folder / _SIDE_INPUTS)
        return {
            "graphs": sorted(self.scorer.graphs),
            "impressions": self.impressions,
            "dot_product": self.dot_product,
        }

    @classmethod
    def load(cls, folder: Path, settings: Any, inputs: frozenset[str], state: dict[str, Any]) -> Self:
        require_extra("onnx", f"Scoring with '{cls.name}'", "onnxruntime", "safetensors")
        from safetensors.numpy import load_file

        return cls(
            settings,
            inputs,
            {name: (folder / f"{name}.onnx").read_bytes() for name in state["graphs"]},
            EmbeddingTables(**load_file(folder / _TABLES)),
            read_whole(folder / _ITEM_IDS)["item_id"],
            impressions=state["impressions"],
            dot_product=state["dot_product"],
            side_inputs=SideInputs.load(folder / _SIDE_INPUTS) if inputs - {"category"} else NO_SIDE_INPUTS,
        )


@dataclass(frozen=True, eq=False)
class _EmbeddingRetriever:
    """A network's queries against its item embeddings, with the popularity correction as the bias."""

    scorer: Scorer
    tables: EmbeddingTables
    is_exact: bool

    def queries(self, batch: Batch) -> np.ndarray:
        return self.scorer.queries(batch)

    def item_vectors(
        self, items: Candidates, embeddings: ItemVectors | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        vectors, rows, category = self.tables.look_up(items.item, items.category)
        bias = self.tables.log_rate[rows].astype(np.float32)
        if self.tables.content_map.size:  # Only their content tells apart the items that training never saw.
            content = self.scorer.side_inputs.content(embeddings, items.item)
            return vectors + content @ self.tables.content_map, bias, np.arange(len(items))
        # Items that share a table row and a category are scored once, so that they tie exactly.
        category_codes = np.unique(category, return_inverse=True)[1]
        pairs = category_codes * len(self.tables.items) + rows
        _, first, index = np.unique(pairs, return_index=True, return_inverse=True)
        return vectors[first], bias[first], index


def _known_keys(corpus: Corpus, vocabulary: CorpusVocabulary) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The items, categories and users that have rows of their own."""
    return (
        vocabulary.items[corpus.item_row > 0],
        vocabulary.categories[corpus.category_row[1:] > 0],
        vocabulary.users[corpus.user_row > 0],
    )


def _tables(
    vocabulary: CorpusVocabulary, corpus: Corpus, settings: NetworkSettings, weights: Weights
) -> EmbeddingTables:
    embeddings = {name: weights[f"embeddings.{name}"] for name in _EMBEDDINGS}
    if corpus.item_content.size and _CONTENT_LAYER in weights:
        embeddings["content_map"] = np.ascontiguousarray(weights[_CONTENT_LAYER].T)
    items, categories, users = _known_keys(corpus, vocabulary)
    log_rate = np.zeros(len(items) + 1)
    if settings.popularity_correction and settings.sampler == "popularity" and not corpus.impressions:
        draws = np.zeros(len(log_rate), np.int64)
        for targets in corpus.blocks:
            draws += np.bincount(corpus.item_row[corpus.item[targets[:, ROW]]], minlength=len(draws))
        log_rate = np.log(np.maximum(draws, 0.5) / len(corpus.train))
    category_keys = np.append(NO_KEY, vocabulary.categories)
    return EmbeddingTables(
        item_keys=items,
        category_keys=categories,
        user_keys=users if embeddings["users"].size else users[:0],
        item_category=np.append(NO_KEY, category_keys[corpus.item_category[corpus.item_row > 0]]),
        log_rate=log_rate,
        **embeddings,
    )


class Frec(NeuralRanker):
    """Li et al., "Modeling User Fatigue for Sequential Recommendation", SIGIR 2024."""

    name = "frec"
    network = "wearout.rankers.neural.kernels.network:FusedFrec"
    settings_type = FrecSettings


class FrecPlus(NeuralRanker):
    """FRec with the time between events, explicit repeat counts, item content, `base_score` and segments."""

    name = "frec-plus"
    network = "wearout.rankers.neural.kernels.network:FusedFrecPlus"
    settings_type = FrecPlusSettings

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        context = {"base_score", *usable_segments(log)} if log.has_non_clicks else set()
        return log.columns & {"category", "embedding", *context}

    @classmethod
    def fit_side_inputs(cls, training: Training, settings: FrecPlusSettings) -> SideInputs:
        return SideInputs.fit(training, content=settings.content, context=settings.context)

    @property
    def segments(self) -> frozenset[str]:
        return frozenset(self.side_inputs.segments) - {"surface"}

    @property
    def history_inputs(self) -> frozenset[str]:
        return self.inputs & {"category"}
