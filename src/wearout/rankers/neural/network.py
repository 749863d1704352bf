"""What every network is given, and the classes that networks extend.

Shapes: B histories of L slots, C candidates for each, vectors of width d.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Sizes:
    """What the log decides about a network. Each count includes the row for the unknown."""

    items: int
    categories: int = 1
    users: int = 1
    impressions: bool = False
    """Whether the log has ignored items."""


@dataclass(eq=False)
class Items:
    """Candidates, or any other items, of some shape S."""

    vectors: Tensor
    """[*S, d]: the item's embedding beside its category's."""
    key: Tensor
    """int64 [*S], only to be compared: equal for the same item, even one that training never met."""
    category: Tensor
    """int64 [*S], likewise; 0 where there is none."""


@dataclass(eq=False)
class History:
    """Events, oldest first, padded before the oldest. A history may be all padding."""

    mask: Tensor
    """bool [B, L]: false on padding."""
    key: Tensor
    """int64 [B, L], as in `Items`, and arbitrary on padding; so is `category`."""
    category: Tensor
    clicked: Tensor
    """float32 [B, L]: 1 if clicked, 0 if ignored or padding."""
    age: Tensor
    """float64 [B, L]: seconds before the candidates' time; 0 on padding. Subtract before rounding."""
    user: Tensor
    """[B, d] if the network `uses_users`."""
    packed: Tensor
    """[events, d]: the vectors where `mask` is true. An exported graph must use `vectors` instead."""

    @cached_property
    def vectors(self) -> Tensor:
        """[B, L, d], zero on padding."""
        slots = self.packed.new_zeros(self.mask.numel(), self.packed.shape[1])
        return slots.index_copy_(0, self.mask.flatten().nonzero()[:, 0], self.packed).unflatten(
            0, self.mask.shape
        )


@dataclass(eq=False)
class Step:
    """One step of training. On a click-only log the first candidate is the positive."""

    history: History
    candidates: Items
    draw: Callable[[tuple[int, ...]], Items]
    """Further negatives, in any shape, for an auxiliary loss."""
    source: Tensor | None = None
    """For whole sequences, int64 [P]: the slots, among all B * L, that the P rows of candidates follow."""
    shared: Items | None = None
    """For whole sequences, [S]: negatives of every row."""
    others: tuple[int, int] = (0, 0)
    """How many of the step's histories other processes hold, before these and after them."""


class Embeddings(nn.Module):
    """The tables, with sparse gradients: a step costs the same however many items there are."""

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
    """Scores candidates given a history, which it encodes once for all of them.

    In evaluation mode a score must not depend on other rows or candidates. The graph is exported by tracing,
    so B and C must flow through tensor shapes (`x.shape[0]`, never `len(x)`), and no branch may rest on data.
    """

    any_length: ClassVar[bool] = False
    """Whether L may be less than `history_length`, in the exported graph too. Spare padding then goes."""
    trains_on_any_length: ClassVar[bool] = False
    """The same in PyTorch alone, for a network whose exported graph needs a fixed L."""
    uses_users: ClassVar[bool] = False
    user_vectors: ClassVar[int] = 1

    def __init__(self, settings: Any, sizes: Sizes):
        super().__init__()
        self.settings, self.sizes = settings, sizes
        self.embeddings = Embeddings(settings, sizes, self.user_vectors if self.uses_users else 0)
        marks = sizes.impressions and settings.history == "shown"
        self.click_mark = nn.Parameter(torch.randn(settings.width) * settings.init_scale) if marks else None
        self.offset = nn.Parameter(torch.zeros(()))
        """On impression logs the trainer adds this to the scores, which makes them log odds of a click."""

    @property
    def input_scale(self) -> float:
        """A factor that lifts new embeddings, whose values are small, to a size at which gates respond."""
        return self.settings.width**0.5

    @property
    def has_own_threads(self) -> bool:
        """Whether nearly all of its work is in compiled kernels, on threads that PyTorch does not know of."""
        return False

    def set_batch_norm_momentum(self, step: int) -> None:
        """Make batch norms keep the plain mean of the first steps' statistics. Steps count from 1.

        Their made-up variance of 1 would otherwise mute the predictor in evaluation for some 70 steps, and
        a short fit of FRec would rank by its penalty on repeats alone.
        """
        for part in self.modules():
            if isinstance(part, nn.BatchNorm1d):
                part.momentum = max(1 / step, 0.1)

    def events(self, history: History) -> Tensor:
        """[B, L, d]: the history's vectors, with clicks marked if it also holds ignored items."""
        if self.click_mark is None:
            return history.vectors
        return history.vectors + history.clicked[..., None] * self.click_mark

    def forward(self, history: History, candidates: Items) -> Tensor:
        """Scores [B, C]."""
        raise NotImplementedError

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor | float]:
        """The scores, and any auxiliary loss, already weighted."""
        return self(step.history, step.candidates), 0.0

    def exported(self, history: History, candidates: Items) -> dict[str, Tensor]:
        """The saved graph's outputs, each [B, C, ...]: `score`, then whatever `explain` should give."""
        return {"score": self(history, candidates)}

    def queries(self, history: History) -> Tensor | None:
        """[B, K, d]: vectors whose products with items find good candidates in a large catalogue."""
        return None


class DotNetwork(Network):
    """An item's score is its best product with the queries, so one matrix product scores a catalogue."""

    def queries(self, history: History) -> Tensor:
        raise NotImplementedError

    def forward(self, history: History, candidates: Items) -> Tensor:
        return (candidates.vectors @ self.queries(history).transpose(1, 2)).amax(2)


class SequenceNetwork(DotNetwork):
    """A causal encoder. With `SequenceSettings`, it trains on every position of a click sequence at once."""

    def states(self, history: History) -> Tensor:
        """[B, L, d]: each slot's query, from that slot and the ones before it."""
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
    """The scores of a step of whole sequences, given the states [P, d] at its `source`."""
    scores = (step.candidates.vectors * states[:, None]).sum(2)
    return scores if step.shared is None else torch.cat((scores, states @ step.shared.vectors.T), 1)


class Predictor(nn.Module):
    """An MLP with batch norm and ReLU, from [..., inputs] to one score [...]."""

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
    """Zero where `mask` is false, even if it is false everywhere."""
    return logits.masked_fill(~mask, -1e30).softmax(dim) * mask
