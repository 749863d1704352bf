"""The base classes of networks, and the inputs that they are given.

Shapes throughout: a batch has B histories of L slots, each with C candidates, and vectors have width d.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Sizes:
    """What a network needs to know about the training log.

    The counts are the rows of the embedding tables. Each includes row 0, which stands for any id that
    training has not seen.
    """

    items: int
    categories: int = 1
    users: int = 1
    impressions: bool = False
    """Whether the log has ignored impressions as well as clicks."""
    content: int = 0
    """The width of `Items.content`, or 0 if there is none. `context` is that of `Items.context`."""
    context: int = 0


@dataclass(eq=False)
class Items:
    """Candidates or other items, arranged in some shape S such as [B, C]."""

    vectors: Tensor
    """[*S, d]: the item's embedding followed by its category's."""
    key: Tensor
    """int64 [*S]: equal for the same item, even one that training has not seen. It is not a table index."""
    category: Tensor
    """int64 [*S]: equal for the same category, and 0 for an item that has none."""
    content: Tensor | None = None
    """[*S, n]: the item's `embedding` as `SideInputs` encodes it, if the ranker reads that."""
    context: Tensor | None = None
    """[*S, n]: the same for a candidate's `base_score` and segments."""


@dataclass(eq=False)
class History:
    """A batch of users' past events, oldest first, with padding in front. A history may be all padding."""

    mask: Tensor
    """bool [B, L]: false on padding."""
    key: Tensor
    """int64 [B, L]: as in `Items`, and arbitrary on padding."""
    category: Tensor
    """int64 [B, L]: as in `Items`, and arbitrary on padding."""
    clicked: Tensor
    """float32 [B, L]: 1 if clicked, 0 if ignored or padding."""
    age: Tensor
    """float64 [B, L]: seconds before the candidates' time, and 0 on padding.

    Take differences of ages before converting to float32, which would lose short intervals.
    """
    user: Tensor
    """[B, user_vectors * d]: the user's embedding, if the network sets `uses_users`."""
    packed: Tensor
    """[events, d]: the vectors of the events, without padding. It is empty during ONNX export."""
    content: Tensor | None = None
    """[B, L, n]: as in `Items`, and arbitrary on padding."""

    @cached_property
    def vectors(self) -> Tensor:
        """[B, L, d]: each event's item embedding followed by its category's, and zero on padding."""
        slots = self.packed.new_zeros(self.mask.numel(), self.packed.shape[1])
        return slots.index_copy_(0, self.mask.flatten().nonzero()[:, 0], self.packed).unflatten(
            0, self.mask.shape
        )


@dataclass(eq=False)
class Step:
    """The inputs of one training step. On a click-only log, each row's first candidate is the positive."""

    history: History
    candidates: Items
    draw: Callable[[tuple[int, ...]], Items]
    """Samples more negative items in the given shape, for an auxiliary loss."""
    source: Tensor | None = None
    """int64 [P], or None unless the step trains on every position of its sequences.

    The candidates then have P rows, and row p is predicted from slot `source[p]` of the flattened histories.
    """
    shared: Items | None = None
    """[S]: negatives for every row of candidates, if the setting `shared_negatives` asks for them."""
    others: tuple[int, int] = (0, 0)
    """In distributed training, how many of the step's histories come before and after this process's."""


class Embeddings(nn.Module):
    """The item, category and user tables. Gradients are sparse, so a step's cost ignores their size."""

    def __init__(self, settings: Any, sizes: Sizes, user_vectors: int):
        super().__init__()
        category_width = settings.category_width if sizes.categories > 1 else 0
        self.items = nn.Parameter(
            torch.randn(sizes.items, settings.width - category_width).mul_(settings.init_scale)
        )
        self.categories = nn.Parameter(
            torch.randn(sizes.categories, category_width).mul_(settings.init_scale)
        )
        shape = (sizes.users, user_vectors * settings.width) if user_vectors else (1, 0)
        self.users = nn.Parameter(torch.randn(shape).mul_(settings.init_scale))

    def forward(self, item: Tensor, category: Tensor) -> Tensor:
        vectors = nn.functional.embedding(item, self.items, sparse=True)
        if not self.categories.shape[1]:
            return vectors
        return torch.cat((vectors, nn.functional.embedding(category, self.categories, sparse=True)), -1)

    def of_users(self, user: Tensor) -> Tensor:
        if not self.users.shape[1]:
            return self.users.new_zeros(len(user), 0)
        return nn.functional.embedding(user, self.users, sparse=True)


class Network(nn.Module):
    """A network that scores candidates given a history. Subclasses implement `forward`.

    In evaluation mode, a score must not depend on the batch's other histories or candidates. The network is
    exported to ONNX by tracing, so take sizes from `x.shape[0]` and not `len(x)`, and do not branch on data.

    Args:
        settings: The ranker's `NetworkSettings`.
        sizes: What the training log determines, such as the number of items.
    """

    any_length: ClassVar[bool] = False
    """Whether L may be less than `history_length`. If so, padding that no history needs is dropped."""
    trains_on_any_length: ClassVar[bool] = False
    """Like `any_length`, for training only: the exported graph keeps a fixed L."""
    uses_users: ClassVar[bool] = False
    """Whether each user gets an embedding, in `History.user`."""
    user_vectors: ClassVar[int] = 1
    """How many vectors of width d that embedding holds."""

    def __init__(self, settings: Any, sizes: Sizes):
        super().__init__()
        self.settings, self.sizes = settings, sizes
        self.embeddings = Embeddings(settings, sizes, self.user_vectors if self.uses_users else 0)
        marks = sizes.impressions and settings.history == "shown"
        self.click_mark = nn.Parameter(torch.randn(settings.width) * settings.init_scale) if marks else None
        self.offset = nn.Parameter(torch.zeros(()))
        """On impression logs, a learned bias that turns the scores into the log odds of a click."""

    @property
    def input_scale(self) -> float:
        """A factor that lifts new embeddings, whose values are small, to a size at which gates respond."""
        return self.settings.width**0.5

    @property
    def has_own_threads(self) -> bool:
        """Whether most of its work runs in compiled kernels, outside PyTorch's thread pool."""
        return False

    def set_batch_norm_momentum(self, step: int) -> None:
        """Make batch norms average the first steps' statistics evenly. `step` counts from 1.

        With the default momentum, their initial variance of 1 lingers for some 70 steps and shrinks the
        predictor's output in evaluation. After a short fit, FRec would then rank by its fatigue penalty
        alone.
        """
        for part in self.modules():
            if isinstance(part, nn.BatchNorm1d):
                part.momentum = max(1 / step, 0.1)

    def events(self, history: History) -> Tensor:
        """[B, L, d]: the history's vectors, plus a learned mark on clicks if it also has ignored items."""
        if self.click_mark is None:
            return history.vectors
        return history.vectors + history.clicked[..., None] * self.click_mark

    def forward(self, history: History, candidates: Items) -> Tensor:
        """Return the candidates' scores, [B, C]. Higher is better."""
        raise NotImplementedError

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor | float]:
        """Return the scores of a training step, and any auxiliary loss, already weighted."""
        return self(step.history, step.candidates), 0.0

    def exported(self, history: History, candidates: Items) -> dict[str, Tensor]:
        """Return the saved graph's outputs by name, each [B, C, ...]. `explain` shows all but `score`."""
        return {"score": self(history, candidates)}

    def queries(self, history: History) -> Tensor | None:
        """Return vectors [B, K, d] for retrieving items by dot product, or None if it cannot retrieve."""
        return None


class DotNetwork(Network):
    """A network whose score is the item's largest dot product with K queries. Subclasses implement `queries`.

    One matrix product can then score a whole catalogue.
    """

    def queries(self, history: History) -> Tensor:
        raise NotImplementedError

    def forward(self, history: History, candidates: Items) -> Tensor:
        return (candidates.vectors @ self.queries(history).transpose(1, 2)).amax(2)


class SequenceNetwork(DotNetwork):
    """A causal encoder whose last state is the query. Subclasses implement `states`.

    With `SequenceSettings`, it trains on every position of a click sequence in one pass.
    """

    def states(self, history: History) -> Tensor:
        """Return [B, L, d]: a query for each slot, computed from that slot and the ones before it."""
        raise NotImplementedError

    def queries(self, history: History) -> Tensor:
        return self.states(history)[:, -1:]

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor | float]:
        if step.source is None:
            return super().training_scores(step)
        return sequence_scores(
            self.states(step.history).flatten(0, 1).index_select(0, step.source), step
        ), 0.0


def sequence_scores(states: Tensor, step: Step) -> Tensor:
    """The scores of a step that trains on every position, from the states [P, d] at `step.source`."""
    scores = (step.candidates.vectors * states[:, None]).sum(2)
    return scores if step.shared is None else torch.cat((scores, states @ step.shared.vectors.T), 1)


class Predictor(nn.Module):
    """An MLP with batch norm and ReLU that maps features [..., inputs] to scores [...].

    Args:
        inputs: The number of features.
        hidden: The sizes of the hidden layers.
    """

    def __init__(self, inputs: int, hidden: tuple[int, ...]):
        super().__init__()
        self.layers = nn.Sequential()
        for size in hidden:
            self.layers.extend([nn.Linear(inputs, size, bias=False), nn.BatchNorm1d(size), nn.ReLU()])
            inputs = size
        self.layers.append(nn.Linear(inputs, 1))

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features.flatten(0, -2)).reshape(features.shape[:-1])


def masked_softmax(logits: Tensor, mask: Tensor, dim: int) -> Tensor:
    """A softmax over the positions where `mask` is true.

    Args:
        logits: The values to normalise.
        mask: Booleans that broadcast to the shape of `logits`.
        dim: The axis to normalise over.

    Returns:
        Weights that are zero where `mask` is false, even if it is false everywhere.
    """
    return logits.masked_fill(~mask, -1e30).softmax(dim) * mask
