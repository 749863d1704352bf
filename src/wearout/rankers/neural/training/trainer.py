"""The training loop that all networks share.

Every random draw follows from the seed, the epoch and the step, so a resumed fit equals an uninterrupted one.
"""

import json
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from wearout.data.log import NEVER, run_offsets
from wearout.errors import InputError
from wearout.metrics.ranking import auc, slate_metrics
from wearout.rankers.neural.inference.tables import UNKNOWN
from wearout.rankers.neural.network import DotNetwork, History, Items, Network, Sizes, Step
from wearout.rankers.neural.settings import NetworkSettings
from wearout.rankers.neural.training.checkpoint import Checkpoint
from wearout.rankers.neural.training.corpus import ROW, Corpus
from wearout.rankers.neural.training.distributed import SINGLE_PROCESS, ProcessGroup
from wearout.rankers.neural.training.examples import (
    ExampleSource,
    ImpressionExamples,
    MiniBatch,
    training_examples,
    validation_examples,
)
from wearout.rankers.neural.training.export import check_exportable, export
from wearout.rankers.neural.training.optimizer import NetworkOptimizer
from wearout.rankers.neural.training.process import (
    Epoch,
    FittedNetwork,
    ProgressCallback,
    TrainingJob,
    Weights,
)
from wearout.rankers.registry import code_digest

DEFAULT_THREADS = 2
_ANNEALED_RATE = 0.05
"""With `anneal`, the share of the learning rate that is left at the end of each epoch."""
_PROCESS_STATUS = Path("/proc/self/status")


class DivergedError(InputError):
    """The loss is not finite. All processes of a group raise this in the same step."""


@dataclass(frozen=True, eq=False)
class TrainedNetwork:
    network: Network
    epochs: list[Epoch]
    checkpoint: Checkpoint | None

    def exported(self) -> FittedNetwork:
        """Export the network to ONNX. Its checkpoint is removed only once that has succeeded."""
        graphs = export(self.network)
        if self.checkpoint:
            self.checkpoint.remove()
        weights = {name: tensor.numpy() for name, tensor in self.network.state_dict().items()}
        return FittedNetwork(
            graphs, weights, isinstance(self.network, DotNetwork), self.epochs, _peak_memory()
        )


def fit(job: TrainingJob, corpus: Corpus, start: Weights, report: ProgressCallback) -> FittedNetwork:
    """Train, from the weights `start` if there are any, and export the best epoch."""
    return train(job, corpus, start, report).exported()


def train(
    job: TrainingJob,
    corpus: Corpus,
    start: Weights,
    report: ProgressCallback,
    group: ProcessGroup = SINGLE_PROCESS,
) -> TrainedNetwork:
    """Train one process's share of a job. Only rank 0 saves checkpoints and ends with the best weights."""
    settings = resolve_name(job.settings_type).model_validate(job.settings)
    device = choose_device(
        settings.device, int(os.environ.get("LOCAL_RANK", "0")) if group.size > 1 else None
    )
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        network_type = resolve_name(job.network)
        if foreign_code := code_digest(network_type):
            check_exportable(network_type(settings, Sizes(20, 3, 3, corpus.impressions)))
        trainer = Trainer(network_type, settings, corpus, job.seed, device, group)
        if start:
            trainer.network.load_state_dict({name: torch.tensor(array) for name, array in start.items()})
        checkpoint = None
        if job.checkpoints is not None and not group.rank:
            context = json.dumps(asdict(job) | {"checkpoints": None, "deadline": None}, sort_keys=True)
            # By name, because the order of a file's tensors is not that of a network's.
            arrays = (start[name] for name in sorted(start))
            checkpoint = Checkpoint(job.checkpoints, corpus.fingerprint(context + foreign_code, *arrays))
        with torch_threads(trainer.threads):
            return TrainedNetwork(trainer.network, trainer.run(report, checkpoint, job.deadline), checkpoint)


def choose_device(name: str, local_rank: int | None = None) -> torch.device:
    """Resolve the `device` setting. In distributed training, a process takes the GPU of its `local_rank`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and local_rank is not None:
        name = f"cuda:{local_rank}"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"PyTorch finds no device '{name}'. Use --set device=cpu, or install a CUDA build.")
    return device


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give PyTorch `count` threads, whatever the number of cores, and restore its setting afterwards."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def ranking_loss(scores: Tensor, clicked: Tensor, counted: Tensor) -> Tensor:
    """Equation 12 of FRec: the softmax loss of each click against the counted non-clicks in its row."""
    rivals = scores.masked_fill(clicked | ~counted, -1e30).logsumexp(1, keepdim=True)
    clicks = clicked & counted
    return (softplus(rivals - scores) * clicks).sum() / clicks.sum().clamp(min=1)


@dataclass
class TrainingProgress:
    """How far a fit has come. `best` indexes `epochs`; the other fields describe the current epoch."""

    epochs: list[Epoch] = field(default_factory=list)
    best: int = 0
    step: int = 0
    loss: float = 0.0
    seconds: float = 0.0


class Trainer:
    """Builds a network for a corpus, and trains it."""

    def __init__(
        self,
        network_type: type[Network],
        settings: NetworkSettings,
        corpus: Corpus,
        seed: int,
        device: torch.device,
        group: ProcessGroup = SINGLE_PROCESS,
    ):
        self.settings, self.corpus, self.seed, self.device, self.group = settings, corpus, seed, device, group
        self._reseed(0)
        items, categories, users = (
            int(rows.max()) + 1 for rows in (corpus.item_row, corpus.category_row, corpus.user_row)
        )
        side_widths = corpus.item_content.shape[1], corpus.context.shape[1]
        with torch_threads(1):
            sizes = Sizes(items, categories, users, corpus.impressions, *side_widths)
            self.network = network_type(settings, sizes)
        group.sync_batch_norms(self.network)
        self.network.to(device)
        self.optimizer = NetworkOptimizer(self.network)
        if corpus.impressions:
            clicks = sum(np.count_nonzero(corpus.click_time[rows[:, ROW]] != NEVER) for rows in corpus.blocks)
            rate = clicks / len(corpus.train)
            self.network.offset.data.fill_(math.log(rate / (1 - rate)))
            # The loss is a mean over clicks, so a fixed prior on the weights is a penalty of 1 / clicks.
            self.optimizer.l2 += settings.shrinkage / int(clicks)
        self._trim = network_type.any_length or network_type.trains_on_any_length
        self.examples = self._examples(0)
        """The examples of the current block of the corpus."""
        self.validation = validation_examples(corpus, settings, self._trim)
        usual = 0.2 if corpus.impressions else 0.02
        self.id_dropout = usual if settings.id_dropout is None else settings.id_dropout

    @property
    def threads(self) -> int:
        """How many threads PyTorch trains with.

        PyTorch splits its sums among its threads, so their number changes the rounding and thus the weights.
        It therefore never follows the number of cores.
        """
        if self.network.has_own_threads:
            return 1  # Idle PyTorch threads spin, which would take cores from the kernels.
        return self.settings.threads or (DEFAULT_THREADS if self.group.size == 1 else 1)

    def run(
        self, report: ProgressCallback, checkpoint: Checkpoint | None = None, deadline: float = math.inf
    ) -> list[Epoch]:
        """Train until the stopping rule ends it, and leave rank 0's network with its best epoch's weights."""
        current, group = self.network.state_dict(), self.group
        best = {} if group.rank else {name: tensor.to("cpu", copy=True) for name, tensor in current.items()}
        parts = {"current": current, "best": best, "adam": self.optimizer.state}
        checkpointed = {
            f"{part}.{name}": tensor for part, state in parts.items() for name, tensor in state.items()
        }
        progress = TrainingProgress()
        if found := group.broadcast_json(checkpoint and checkpoint.restore(checkpointed)):
            group.broadcast(self.optimizer.state.values())
            progress = TrainingProgress([Epoch(**epoch) for epoch in found.pop("epochs")], **found)
            report(0, f"resuming in epoch {len(progress.epochs) + 1}, after step {progress.step:,}")
        group.broadcast(current.values())
        limit = self.settings.epochs
        while len(progress.epochs) < min(limit, progress.best + 1 + self.settings.patience):
            if progress.epochs and not progress.step and group.broadcast_json(time.monotonic() > deadline):
                report(1, f"no time is left for epoch {len(progress.epochs) + 1} (--time-budget)")
                break
            number = len(progress.epochs) + 1
            self.network.train()
            for step, done in islice(self.steps(number), progress.step, None):
                started = time.perf_counter()
                if self.settings.anneal:
                    self.optimizer.rate = self.settings.learning_rate * (1 - (1 - _ANNEALED_RATE) * done)
                progress.loss += self.take_step(step, self._reseed(number, progress.step + 1))
                progress.step += 1
                progress.seconds += time.perf_counter() - started
                if checkpoint and checkpoint.is_due:
                    checkpoint.save(checkpointed, asdict(progress))
                report((number - 1 + done) / limit, None)
            epoch = Epoch(progress.loss / progress.step, self.validate(), progress.seconds)
            progress = TrainingProgress([*progress.epochs, epoch], progress.best)
            if (
                epoch.validation is None
                or number == 1
                or epoch.validation > (progress.epochs[progress.best].validation or 0)
            ):
                progress.best = number - 1
                for name, tensor in best.items():
                    tensor.copy_(current[name])
            if checkpoint:
                checkpoint.save(checkpointed, asdict(progress))
            report(number / limit, self._summary(number, epoch))
        for name, tensor in best.items():
            current[name].copy_(tensor)
        return progress.epochs

    def steps(self, epoch: int) -> Iterator[tuple[np.ndarray, float]]:
        """Yield an epoch's steps, each with the fraction of the epoch done after it.

        The blocks of the corpus come in random order, and each is shuffled.
        """
        rng, blocks = self._reseed(epoch), self.corpus.block_count
        for position, block in enumerate(rng.permutation(blocks)):
            if blocks > 1:
                self.examples = self._examples(block)
            steps = self.examples.steps(rng)
            for place, step in enumerate(steps, 1):
                yield step, (position + place / len(steps)) / blocks

    def take_step(self, step: np.ndarray, rng: np.random.Generator) -> float:
        """Update the network on one step's examples, and return the loss."""
        sample = self.examples.sample(step, rng)
        if not len(sample.item):
            return 0.0
        self.network.set_batch_norm_momentum(self.optimizer.steps + 1)
        if not math.isfinite(loss := self.compute_gradients(sample, rng)):
            raise DivergedError(f"Training diverged: the loss became {loss}. Lower learning_rate.")
        self.optimizer.step()
        return loss

    def compute_gradients(self, sample: MiniBatch, rng: np.random.Generator) -> float:
        """Compute the gradients of a mini-batch, shared among the processes, and return its loss."""
        histories, group = len(sample.user), self.group
        shares = group.split_rows(histories)
        parts = [sample.of_histories(share) for share in shares]
        if all(len(part.item) for part in parts):
            own, share, copies = parts[group.rank], shares[group.rank], 1
        else:  # There are too few examples to share, so every process takes them all.
            own, share, copies = sample, slice(0, histories), group.size
        step = replace(self.tensors(own, rng, self.id_dropout), others=(share.start, histories - share.stop))
        loss = self.loss(own, step, sample) / copies
        loss.backward()
        return group.all_reduce_gradients(self.optimizer.dense, self.optimizer.tables, loss)

    def loss(self, sample: MiniBatch, step: Step, whole: MiniBatch) -> Tensor:
        """The contribution of `sample`, this process's share, to the loss of the `whole` mini-batch."""
        scores, auxiliary = self.network.training_scores(step)
        clicked, counted = self._tensor(sample.clicked), self._tensor(sample.counted)
        weight = len(sample.item) / len(whole.item)
        if not self.corpus.impressions:  # A faster form of `ranking_loss`, for one click a row.
            return (auxiliary - scores.masked_fill(~counted, -1e30).log_softmax(1)[:, 0].mean()) * weight
        own, clicks = (max(int(np.count_nonzero(each.clicked & each.counted)), 1) for each in (sample, whole))
        loss = ranking_loss(scores, clicked, counted) * (own / clicks) + auxiliary * weight
        # The softmax learns nothing from slates with no click or with one item, which is where fatigue shows,
        # so add a log loss. Both are divided by the clicks, to keep their balance at any click rate.
        pointwise = binary_cross_entropy_with_logits(
            scores + self.network.offset, clicked.float(), counted.float(), reduction="sum"
        )
        return loss + pointwise / clicks

    @torch.no_grad()
    def validation_scores(self, examples: ExampleSource) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each validation candidate's score, outcome and user, gathered from all processes."""
        self.network.eval()

        rng, parts = np.random.default_rng(0), []
        for which in examples.steps(rng):
            sample = examples.sample(which, rng)
            share = self.group.split_rows(len(sample.user))[self.group.rank]
            step = self.tensors(sample.of_histories(share), rng, 0.0)
            scores = np.zeros(sample.item.shape, np.float32)
            if share.stop > share.start:
                scores[share] = self.network(step.history, step.candidates).cpu().numpy()
            users = np.broadcast_to(sample.user[:, None], scores.shape)
            parts.append([part[sample.counted] for part in (scores, sample.clicked, users)])
        scores, clicked, users = map(np.concatenate, zip(*parts, strict=True))
        return self.group.all_reduce(torch.from_numpy(scores)).numpy(), clicked, users

    @property
    def validation_metric(self) -> str:
        """The name of the score that stops training.

        Where slates hold one item, GAUC would penalise knowing the user: it compares only rows from different
        times, and a user's running click rate is highest just after their clicks.
        """
        if not isinstance(self.validation, ImpressionExamples):
            return "MRR" if self.settings.stop_on == "mrr" else "list AUC"
        return "GAUC" if self.validation.size > 1 else "AUC"

    def validate(self) -> float | None:
        """The `validation_metric`, or None if there is nothing to validate on."""
        if self.validation is None:
            return None
        scores, clicked, users = self.validation_scores(self.validation)
        found = _validation_score(self.validation_metric, scores, clicked, users)
        # Broadcast, so that all processes stop together.
        return self.group.broadcast_json(None if math.isnan(found) else found)

    def tensors(self, sample: MiniBatch, rng: np.random.Generator, id_dropout: float) -> Step:
        """Look up a mini-batch's embeddings.

        A share `id_dropout` of the ids, chosen by a salted hash, use the unknown row. A dropped item is
        unknown in the history and among the candidates alike, as a new item would be.
        """
        corpus, embeddings, tensor = self.corpus, self.network.embeddings, self._tensor
        salt = rng.integers(2**32, size=2, dtype=np.uint32) | np.uint32(1)

        def rows(table_rows: np.ndarray, codes: np.ndarray) -> Tensor:
            dropped = codes.astype(np.uint32) * salt[0] + salt[1] < id_dropout * 2**32
            return tensor(np.where(dropped, UNKNOWN, table_rows[codes]))

        def vectors(item: np.ndarray, category: np.ndarray) -> Tensor:
            return embeddings(rows(corpus.item_row, item), tensor(corpus.category_row[category]))

        def content(item: np.ndarray) -> Tensor | None:
            return tensor(corpus.item_content.take(item, axis=0)) if corpus.item_content.size else None

        def described(found: Tensor, item: np.ndarray, category: np.ndarray) -> Items:
            return Items(found, tensor(item).long(), tensor(category).long(), content(item))

        def draw(shape: tuple[int, ...]) -> Items:
            item = self.examples.pool[rng.integers(len(self.examples.pool), size=shape)]
            return described(vectors(item, corpus.item_category[item]), item, corpus.item_category[item])

        windows = sample.windows
        mask, item, category = windows.event >= 0, corpus.item[windows.event], corpus.category[windows.event]
        shared = np.empty(0, np.int32) if sample.shared is None else sample.shared
        # One look-up for all, because PyTorch sorts sparse gradients in order to add them.
        items = item[mask], sample.item.ravel(), shared
        categories = category[mask], sample.category.ravel(), corpus.item_category[shared]
        found = vectors(np.concatenate(items), np.concatenate(categories)).split(
            [len(part) for part in items]
        )
        history = History(
            mask=tensor(mask),
            key=tensor(item).long(),
            category=tensor(category).long(),
            clicked=tensor(windows.clicked),
            age=tensor(windows.age),
            user=embeddings.of_users(rows(corpus.user_row, sample.user)),
            packed=found[0],
            content=content(item),
        )
        candidates = described(found[1].unflatten(0, sample.item.shape), sample.item, sample.category)
        if corpus.context.size:
            candidates.context = tensor(corpus.context[sample.row])
        return Step(
            history,
            candidates,
            draw,
            None if sample.source is None else tensor(sample.source),
            None if sample.shared is None else described(found[2], shared, categories[2]),
        )

    def _examples(self, block: int) -> ExampleSource:
        corpus = replace(self.corpus, train=self.corpus.blocks[block])
        return training_examples(corpus, self.settings, self._trim)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _reseed(self, epoch: int, step: int = 0) -> np.random.Generator:
        """Seed PyTorch for an epoch and step, and return a NumPy generator for the same."""
        rng = np.random.default_rng((self.seed, epoch, step))
        seed = int(rng.integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                torch.cuda.manual_seed(seed)
        return rng

    def _summary(self, number: int, epoch: Epoch) -> str:
        metric = self.validation_metric
        validation = "" if epoch.validation is None else f", validation {metric} {epoch.validation:.4f}"
        return f"epoch {number}, loss {epoch.loss:.4f}{validation}, {epoch.seconds:.1f} s"


def _validation_score(metric: str, scores: np.ndarray, clicked: np.ndarray, users: np.ndarray) -> float:
    """The named metric, or the AUC of all rows if no user or slate has both outcomes."""
    if metric == "AUC":
        return float(auc(scores, clicked))
    if metric == "GAUC":
        order = np.argsort(users)
        offsets = run_offsets(users[order])
        values = slate_metrics(scores[order], clicked[order], offsets, ())["list_auc"]
        weights = np.diff(offsets)
    else:  # Each click is followed by its negatives.
        metrics = slate_metrics(scores, clicked, np.append(np.flatnonzero(clicked), len(clicked)), ())
        values = metrics["mrr" if metric == "MRR" else "list_auc"]
        weights = np.ones(len(values))
    known = ~np.isnan(values)
    return float(np.average(values[known], weights=weights[known]) if known.any() else auc(scores, clicked))


def _peak_memory() -> int | None:
    """The most bytes that this process has held, or None if the system does not say."""
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would include what the parent process held. Sandboxes may lack this file or line.
    try:
        status = _PROCESS_STATUS.read_bytes()
    except OSError:
        return None
    peak = re.search(rb"^VmHWM:\s*(\d+) kB", status, re.MULTILINE)
    return int(peak[1]) * 1024 if peak else None
