"""`frec-plus`: FRec with the time between events, explicit repeat counts, item content and context.

FRec's equations 1 to 9 are unchanged, so the same kernels compute them. Content changes the vectors that go
in, and everything else joins what comes out.
"""

import math
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from wearout.rankers.neural.models.frec import FrecNetwork, FrecPrediction
from wearout.rankers.neural.models.layers import log_time
from wearout.rankers.neural.network import History, Items, Sizes, masked_softmax
from wearout.rankers.neural.settings import FrecPlusSettings

HALF_LIVES = (60, 1800, 6 * 3600, 3 * 86_400, math.inf)
"""In seconds. Each count is taken once with each of these decays."""
CLOSENESS_SCALES = {"near_duplicate": 0.05, "topic": 0.25}
"""In these counts, another item adds exp((cosine similarity - 1) / scale)."""
TIME_HEADS = 4
LINEAR_GAIN = 3
"""The linear path's output is multiplied by this, so that it learns faster and shrinks less than MLP4."""


class TimedInterests(nn.Module):
    """Interests that weigh each event by when it happened: x [B, L, d] -> queries [B, TIME_HEADS, d]."""

    def __init__(self, width: int):
        super().__init__()
        self.attention = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, TIME_HEADS, bias=False))
        self.recency = nn.Parameter(torch.linspace(0, 3, TIME_HEADS))
        """Each head starts by weighing the nth newest event as n to the minus this power."""
        self.maps = nn.Parameter(torch.eye(width).repeat(TIME_HEADS, 1, 1))

    def forward(self, x: Tensor, history: History) -> Tensor:
        real = history.mask.float()
        log_rank = (real.sum(1, keepdim=True) - real.cumsum(1) + 1).log()
        until_next = history.age - pad(history.age[:, 1:], (0, 1))
        timing = (log_time(history.age), log_time(until_next.clamp(min=0)), log_rank / 2, history.clicked)
        logits = self.attention(torch.stack(timing, 2)) - log_rank[..., None] * self.recency
        interests = masked_softmax(logits.transpose(1, 2), history.mask[:, None], 2) @ x
        return (interests.transpose(0, 1) @ self.maps).transpose(0, 1)


def event_weights(history: History, with_clicks: bool) -> Tensor:
    """[B, L, W]: what an event adds to a count under each of `HALF_LIVES`, and then to a count of clicks."""
    rates = history.clicked.new_tensor([math.log(2) / seconds for seconds in HALF_LIVES])
    # The bound keeps the weights from becoming subnormal numbers, which are very slow on a CPU.
    weights = (-(history.age.float()[..., None] * rates).clamp(max=30)).exp() * history.mask[..., None]
    return torch.cat((weights, weights * history.clicked[..., None]), 2) if with_clicks else weights


def log_counts(history: History, candidates: Items, with_clicks: bool) -> dict[str, Tensor]:
    """log(1 + n) for each kind of event that is like the candidate, as [B, C, W] (see `event_weights`)."""
    same = candidates.key[:, :, None] == history.key[:, None]
    category = candidates.category[:, :, None]
    same_category = (category == history.category[:, None]) & (category != 0)
    likeness = {"item": same.float(), "category": same_category.float()}
    if candidates.content is not None and history.content is not None:
        cosine = candidates.content @ history.content.transpose(1, 2)
        likeness |= {kind: ((cosine - 1) / scale).exp() * ~same for kind, scale in CLOSENESS_SCALES.items()}
    weights = event_weights(history, with_clicks)
    counts = {kind: (alike @ weights + 1).log() for kind, alike in likeness.items()}
    return counts | {"any": (weights.sum(1, keepdim=True) + 1).log().expand_as(counts["item"])}


class FrecPlusNetwork(FrecNetwork):
    """`frec-plus` in plain PyTorch. `kernels.network.FusedFrecPlus` computes the same numbers faster."""

    settings: FrecPlusSettings

    def __init__(self, settings: FrecPlusSettings, sizes: Sizes):
        decays = len(HALF_LIVES) * (2 if sizes.impressions else 1)
        kinds = 3 + (len(CLOSENESS_SCALES) if sizes.content else 0)  # The keys of `log_counts`.
        explicit = TIME_HEADS + sizes.context + (kinds * decays if settings.counts else 0)
        super().__init__(settings, sizes, extra_features=explicit)
        self.timed_interests = TimedInterests(settings.width)
        self.content = nn.Linear(sizes.content, settings.width, bias=False) if sizes.content else None
        self.linear = nn.Linear(explicit, 1, bias=False)
        """A path from the explicit features straight to the score, which needs few rows to learn."""
        flags = max(sizes.context - 1, 0)
        self.by_segment = nn.Linear(flags, 1 + decays, bias=False) if flags and settings.counts else None
        """What each of a candidate's segments adds to those weights, for `base_score` and for repeats."""
        self.count_fatigue = nn.Parameter(torch.zeros(2, len(HALF_LIVES)))
        """Before a softplus: the fatigue from repeats and from near-duplicates, under each decay."""
        self._start_from_the_base_score()

    @torch.no_grad()
    def _start_from_the_base_score(self) -> None:
        """Make the first scores `base_score` plus the timed interests' matches, with no noise from MLP4."""
        self.predictor.layers[-1].get_parameter("weight").zero_()
        self.linear.weight.zero_()
        if self.by_segment is not None:
            self.by_segment.weight.zero_()
        if self.content is not None:
            self.content.weight.normal_(std=self.settings.init_scale)

    def history_as_read(self, history: History) -> History:
        """The history, with a linear map of each item's content added to its vector, and any times hidden."""
        if not self.settings.time:
            history = without_times(history)
        if self.content is None or history.content is None:
            return history
        if history.packed.dim() == 2:
            return replace(history, packed=history.packed + self.content(history.content[history.mask]))
        changed = copy(history)  # An export has padded vectors only.
        changed.vectors = history.vectors + self.content(history.content) * history.mask[..., None]
        return changed

    def prediction(self, history: History, candidates: Items) -> FrecPrediction:
        history = self.history_as_read(history)
        if self.content is not None:
            candidates = replace(candidates, vectors=candidates.vectors + self.content(candidates.content))
        encoding = self.encode(history, candidates)
        fatigue = self.mean_fatigue(encoding, history)

        queries = self.timed_interests(self.events(history), history)
        matches = candidates.vectors @ queries.transpose(1, 2)
        explicit, direct = [matches], matches.sum(2)
        if candidates.context is not None:
            explicit.append(candidates.context)
            direct = direct + candidates.context[..., 0]  # The standardised base_score.
        if self.settings.counts:
            counts = log_counts(history, candidates, self.sizes.impressions)
            explicit += counts.values()
            fatigue = fatigue + self.fatigue_from(counts)
            if self.by_segment is not None and candidates.context is not None:
                terms = torch.cat((candidates.context[..., :1], counts["item"]), 2)
                direct = direct + LINEAR_GAIN * (self.by_segment(candidates.context[..., 1:]) * terms).sum(2)

        features = torch.cat(explicit, 2)
        scores = self.penalised_scores(torch.cat((encoding.features, features), 2), fatigue)
        direct = direct + LINEAR_GAIN * self.linear(features)[..., 0]
        # The retrieval loss maps these interests to queries, and most of the score is the timed ones' match.
        encoding = encoding._replace(interests=encoding.interests + queries.sum(1, keepdim=True))
        return FrecPrediction(scores + direct, fatigue, encoding)

    def fatigue_from(self, counts: dict[str, Tensor]) -> Tensor:
        """[B, C]. Its weights are positive, so it rises with repeats and near-duplicates, even new ones."""
        weights = softplus(self.count_fatigue - 3)  # They start at about 0.05, and L2 pulls them back there.
        fatigue = counts["item"][..., : len(HALF_LIVES)] @ weights[0]
        if "near_duplicate" in counts:
            fatigue = fatigue + counts["near_duplicate"][..., : len(HALF_LIVES)] @ weights[1]
        return fatigue

    def queries(self, history: History) -> Tensor:
        history = self.history_as_read(history)
        x = self.events(history)
        interests = self.interests(x, history.mask) + self.timed_interests(x, history).sum(1, keepdim=True)
        return self.retrieval(interests) * self.input_scale


def without_times(history: History) -> History:
    """The history as if all its events had just happened, so that only their order is left."""
    timeless = copy(history)
    timeless.age = history.age * 0
    return timeless
