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
CLOSENESS_SCALES = (0.05, 0.25)
"""Another item counts as exp((cosine - 1) / scale). The first finds near-duplicates, the second a topic."""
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


def likeness(history: History, candidates: Items) -> list[Tensor]:
    """How far each event is the candidate's item, its category and, given content, close to it: [B, C, L]."""
    same = candidates.key[:, :, None] == history.key[:, None]
    category = candidates.category[:, :, None]
    found = [same.float(), ((category == history.category[:, None]) & (category != 0)).float()]
    if candidates.content is not None and history.content is not None:
        cosine = candidates.content @ history.content.transpose(1, 2)
        found += [((cosine - 1) / scale).exp() * ~same for scale in CLOSENESS_SCALES]
    return found


class FrecPlusNetwork(FrecNetwork):
    """`frec-plus` in plain PyTorch. `kernels.network.FusedFrecPlus` computes the same numbers faster."""

    settings: FrecPlusSettings

    def __init__(self, settings: FrecPlusSettings, sizes: Sizes):
        decays = len(HALF_LIVES) * (2 if sizes.impressions else 1)
        kinds = 3 + (len(CLOSENESS_SCALES) if sizes.content else 0)
        explicit = TIME_HEADS + sizes.context + (kinds * decays if settings.counts else 0)
        super().__init__(settings, sizes, extra_features=explicit)
        self.timed_interests = TimedInterests(settings.width)
        self.content = nn.Linear(sizes.content, settings.width, bias=False) if sizes.content else None
        self.linear = nn.Linear(explicit, 1, bias=False)
        """A path from the explicit features straight to the score, which needs few rows to learn."""
        self.count_fatigue = nn.Parameter(torch.zeros(2, len(HALF_LIVES)))
        """Before a softplus: the fatigue from repeats and from near-duplicates, under each decay."""
        self._start_from_the_base_score()

    @torch.no_grad()
    def _start_from_the_base_score(self) -> None:
        """Make the first scores `base_score` plus the timed interests' matches, with no noise from MLP4."""
        self.predictor.layers[-1].get_parameter("weight").zero_()
        self.linear.weight.zero_()
        if self.content is not None:
            self.content.weight.normal_(std=self.settings.init_scale)

    def history_with_content(self, history: History) -> History:
        """The history, with a linear map of each item's content added to its vector."""
        if self.content is None or history.content is None:
            return history
        if history.packed.dim() == 2:
            return replace(history, packed=history.packed + self.content(history.content[history.mask]))
        changed = copy(history)  # An export has padded vectors only.
        changed.vectors = history.vectors + self.content(history.content) * history.mask[..., None]
        return changed

    def prediction(self, history: History, candidates: Items) -> FrecPrediction:
        if not self.settings.time:
            history = without_times(history)
        history = self.history_with_content(history)
        if self.content is not None:
            candidates = replace(candidates, vectors=candidates.vectors + self.content(candidates.content))
        encoding = self.encode(history, candidates)
        fatigue = self.mean_fatigue(encoding, history)

        queries = self.timed_interests(self.events(history), history)
        explicit = [candidates.vectors @ queries.transpose(1, 2)]
        direct = explicit[0].sum(2)
        if candidates.context is not None:
            direct = direct + candidates.context[..., 0]
            explicit.append(candidates.context)
        if self.settings.counts:
            weights = event_weights(history, self.sizes.impressions)
            counts = [(alike @ weights + 1).log() for alike in likeness(history, candidates)]
            everything = (weights.sum(1, keepdim=True) + 1).log().expand_as(counts[0])
            explicit += [*counts, everything]
            # Positive weights make fatigue rise with repeats and near-duplicates, whatever training met.
            repeats_and_duplicates = counts[::2]
            for tiring, weight in zip(repeats_and_duplicates, softplus(self.count_fatigue - 3), strict=False):
                fatigue = fatigue + tiring[..., : len(HALF_LIVES)] @ weight

        features = torch.cat(explicit, 2)
        scores = self.penalised_scores(torch.cat((encoding.features, features), 2), fatigue)
        direct = direct + LINEAR_GAIN * self.linear(features)[..., 0]
        return FrecPrediction(scores + direct, fatigue, encoding)

    def queries(self, history: History) -> Tensor:
        return super().queries(self.history_with_content(history))


def without_times(history: History) -> History:
    """The history as if all its events had just happened, so that only their order is left."""
    timeless = copy(history)
    timeless.age = history.age * 0
    return timeless
