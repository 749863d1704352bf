"""FRec: Li et al., "Modeling User Fatigue for Sequential Recommendation", SIGIR 2024.

Equation numbers and symbols are the paper's. The window is the newest T events of a history, or all if there
are fewer. The similarity matrix F has G channels: one for each of the K interests and, on impression logs,
two more for "same item" and "clicked". docs/networks.md lists the departures from the paper.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, leaky_relu, pad

from wearout.rankers.neural.network import History, Items, Network, Predictor, Sizes, Step, masked_softmax
from wearout.rankers.neural.settings import FrecSettings

SLOPE = 0.2
"""The slope of every leaky ReLU. In MLP3, plain ReLUs die, and a batch norm reverses what it learns."""
EPSILON = 1e-12
"""Added to |H_k| squared, which is 0 for an empty history."""


class Interests(nn.Module):
    """Equation 1: x [B, L, d] -> H [B, K, d]."""

    def __init__(self, width: int, interests: int):
        super().__init__()
        self.hidden, self.out = nn.Linear(width, width // 2), nn.Linear(width // 2, interests, bias=False)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        attention = masked_softmax(self.out(self.hidden(x).tanh()).transpose(1, 2), mask[:, None], 2)
        return attention @ x


def similarity(x: Tensor, e: Tensor, interests: Tensor) -> Tensor:
    """Equation 2: x [B, T, d], e [B, C, d], H [B, K, d] -> F [B, C, T, K]."""
    directions = (interests * (interests.square().sum(2, keepdim=True) + EPSILON).rsqrt()).transpose(1, 2)
    return 1 / (1 + ((e @ directions)[:, :, None] - (x @ directions)[:, None]).abs())


class CrossLayers(nn.Module):
    """Equations 4 and 6, along the last axis: X_0 [..., n] -> [X_C, X_0] [..., 2n]."""

    def __init__(self, size: int, settings: FrecSettings):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(size, size, bias=False) for _ in range(settings.cross_layers))
        self.crossed = settings.cross

    def forward(self, first: Tensor) -> Tensor:
        x = first
        for layer in self.layers:
            x = first * layer(x) + x if self.crossed else leaky_relu(layer(x), SLOPE)
        return torch.cat((x, first), -1)


class ScalarMlp(nn.Module):
    """MLP2 and MLP3: [..., 2n] -> [...]."""

    def __init__(self, size: int, bias: bool):
        super().__init__()
        self.hidden, self.out = nn.Linear(2 * size, size), nn.Linear(size, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(leaky_relu(self.hidden(x), SLOPE))[..., 0]


class InterestFusion(nn.Module):
    """Equations 4 and 5: F [B, C, T, K] -> the interests' weights w [B, C, K]."""

    def __init__(self, settings: FrecSettings):
        super().__init__()
        self.window = settings.window
        self.cross, self.mlp = CrossLayers(self.window, settings), ScalarMlp(self.window, bias=False)

    def forward(self, similar: Tensor) -> Tensor:
        # Padding goes before the oldest item, so that a slot of W_c always means the same recency.
        padded = pad(similar.transpose(2, 3), (self.window - similar.shape[2], 0))
        return self.mlp(self.cross(padded)).softmax(2)


class CausalConvolutions(nn.Module):
    """Equation 7: [Q_C, Q_0] [B, C, T, 2G] -> q [B, C, T, channels]."""

    def __init__(self, inputs: int, settings: FrecSettings):
        super().__init__()
        self.span = settings.kernel_width
        sizes = zip((inputs, *settings.channels), settings.channels, strict=False)
        self.layers = nn.ModuleList(
            nn.Conv1d(before, after, self.span, bias=False) for before, after in sizes
        )

    def forward(self, crossed: Tensor) -> Tensor:
        q = crossed.flatten(0, 1).transpose(1, 2)
        for layer in self.layers:
            q = leaky_relu(layer(pad(q, (self.span - 1, 0))), SLOPE)
        return q.transpose(1, 2).reshape(*crossed.shape[:3], -1)


class FatigueGatedUnit(nn.Module):
    """Equation 8: x [B, T, d], q [B, C, T, channels], h [B, C, d] -> the last state [B, C, d].

    The rows of W and U are those of z, r and the proposal, in that order; V has the first two.
    """

    def __init__(self, settings: FrecSettings):
        super().__init__()
        d = self.width = settings.width
        self.w, self.u = nn.Linear(d, 3 * d), nn.Linear(d, 3 * d, bias=False)
        self.v = nn.Linear(settings.channels[-1], 2 * d, bias=False)

    def forward(self, x: Tensor, q: Tensor | None, state: Tensor, mask: Tensor) -> Tensor:
        parts = [2 * self.width, self.width]
        gates, proposals = self.w(x)[:, None].split(parts, 3)
        if q is not None:
            gates = gates + self.v(q)
        u_gates, u_proposal = self.u.weight.T.split(parts, 1)
        for gate, proposal, real in zip(gates.unbind(2), proposals.unbind(2), mask.unbind(1), strict=True):
            z, r = (gate + state @ u_gates).sigmoid().chunk(2, 2)
            state = torch.lerp(state, (proposal + (r * state) @ u_proposal).tanh(), z * real[:, None, None])
        return state


class FrecEncoding(NamedTuple):
    """The results of equations 1 to 9 for each history and candidate."""

    features: Tensor
    """[B, C, 3d]: long-term interest, short-term interest and the candidate."""
    event_fatigue: Tensor
    """[B, C, T]: MLP3's output for each event in the window, and 0 on padding. Its mean is the fatigue f."""
    interests: Tensor
    """The interests H, [B, K, d]."""
    weights: Tensor
    """The weight of each interest in the long-term interest, [B, C, K]."""


class FrecPrediction(NamedTuple):
    """The scores y and the fatigue f, both [B, C], and what they were computed from."""

    scores: Tensor
    fatigue: Tensor
    encoding: FrecEncoding


class FrecNetwork(Network):
    """FRec in plain PyTorch. `kernels.network.FusedFrec` computes the same numbers faster.

    A subclass that gives MLP4 further inputs passes their number as `extra_features`.
    """

    settings: FrecSettings

    def __init__(self, settings: FrecSettings, sizes: Sizes, extra_features: int = 0):
        super().__init__(settings, sizes)
        self.channels = settings.interests + (2 if sizes.impressions else 0)
        self.interests = Interests(settings.width, settings.interests)
        self.fusion = InterestFusion(settings)
        self.cross = CrossLayers(self.channels, settings)
        self.convolutions = CausalConvolutions(2 * self.channels, settings)
        self.recurrent = FatigueGatedUnit(settings)
        self.fatigue_mlp = ScalarMlp(self.channels, bias=True)
        self.predictor = Predictor(3 * settings.width + extra_features + sizes.impressions, settings.hidden)
        self.retrieval = nn.Linear(settings.width, settings.width)
        self._start_as_a_repeat_detector()

    @torch.no_grad()
    def _start_as_a_repeat_detector(self) -> None:
        """Initialise MLP3 so that it rises with similarity, most steeply near 1.

        On a log whose users return to items, a random start often makes -tanh(f) a bonus for similar items,
        and the contrastive loss never reverses that.
        """
        hidden, out = self.fatigue_mlp.hidden, self.fatigue_mlp.out
        hidden.weight.abs_()
        if self.sizes.impressions:
            hidden.weight[:, self.channels - 1 :: self.channels] = 0  # A click is no sign of similarity.
        hidden.bias.copy_(-0.8 * hidden.weight.sum(1))
        out.weight.abs_()
        out.bias.zero_()

    def encode(self, history: History, candidates: Items) -> FrecEncoding:
        """Equations 1 to 9."""
        window = slice(-self.settings.window, None)
        x, e, mask = self.events(history), candidates.vectors, history.mask[:, window]
        interests = self.interests(x, history.mask)
        similar = similarity(history.vectors[:, window], e, interests) * mask[:, None, :, None]
        weights = self.interest_weights(similar)
        long_term = weights @ interests
        crossed = self.cross(self.with_exposure(similar, history, candidates))
        q = self.convolutions(crossed) if self.settings.fatigue_gates else None
        short_term = self.recurrent(x[:, window], q, long_term, mask)
        return FrecEncoding(
            torch.cat((long_term, short_term, e), 2),
            self.fatigue_mlp(crossed) * mask[:, None],
            interests,
            weights,
        )

    def interest_weights(self, similar: Tensor) -> Tensor:
        if self.settings.fusion:
            return self.fusion(similar)
        return torch.ones_like(similar[:, :, 0]) / self.settings.interests

    def repeats(self, history: History, candidates: Items) -> Tensor:
        """bool [B, C, T]: where the window holds the candidate itself."""
        window = slice(-self.settings.window, None)
        return (candidates.key[:, :, None] == history.key[:, None, window]) & history.mask[:, None, window]

    def with_exposure(self, similar: Tensor, history: History, candidates: Items) -> Tensor:
        """Append the "same item" and "clicked" channels to F, on impression logs: [B, C, T, G].

        New items share one embedding, so F alone cannot tell a repeat from another new item of its category.
        """
        if not self.sizes.impressions:
            return similar
        same = self.repeats(history, candidates).float()
        clicked = history.clicked[:, None, -self.settings.window :].expand_as(same)
        return torch.cat((similar, same[..., None], clicked[..., None]), 3)

    def mean_fatigue(self, encoding: FrecEncoding, history: History) -> Tensor:
        """Equation 9: the fatigue f, [B, C]."""
        events = history.mask[:, -self.settings.window :].float().sum(1, keepdim=True)
        return encoding.event_fatigue.sum(2) / events.clamp(min=1)

    def penalised_scores(self, features: Tensor, fatigue: Tensor) -> Tensor:
        """Equation 11: the scores y, [B, C].

        Equation 10 makes f rise with repeats whether or not users tire. Ignored items can tell, so on
        impression logs MLP4 also sees the penalty, and learns to add to it or to cancel it.
        """
        penalty = fatigue.tanh()
        if self.sizes.impressions:
            features = torch.cat((features, penalty[..., None]), 2)
        return self.predictor(features) - penalty

    def prediction(self, history: History, candidates: Items) -> FrecPrediction:
        """Equations 1 to 9, and 11."""
        encoding = self.encode(history, candidates)
        fatigue = self.mean_fatigue(encoding, history)
        return FrecPrediction(self.penalised_scores(encoding.features, fatigue), fatigue, encoding)

    def forward(self, history: History, candidates: Items) -> Tensor:
        return self.prediction(history, candidates).scores

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor]:
        """The scores, and the sum of three auxiliary losses.

        They are the contrastive loss of equation 10, the retrieval loss, and a penalty on f squared. Equation
        10 ignores a shift of f, so without that penalty f would drift until tanh(f) saturated.
        """
        scores, fatigue, encoding = self.prediction(step.history, step.candidates)
        loss = self.settings.anchor * fatigue.square().mean() + self.retrieval_loss(encoding, step, scores)
        if self.settings.alpha:
            mask = step.history.mask[:, -self.settings.window :]
            repeats = self.repeats(step.history, step.candidates)[:, 0]
            replaced = augment(mask, repeats, self.settings.augmentations, step.others)
            rises = self.fatigue_increase(encoding.event_fatigue[:, 0], replaced, mask)
            contrast = pad(-rises, (1, 0)).logsumexp(1) * mask[:, -1]
            loss = loss + self.settings.alpha * contrast.mean()
        return scores, loss

    def retrieval_loss(self, encoding: FrecEncoding, step: Step, scores: Tensor) -> Tensor:
        """Train a linear map of the interests to imitate the scores. No gradient reaches anything else."""
        queries = self.retrieval(encoding.interests.detach())
        products = queries @ step.candidates.vectors.detach().transpose(1, 2)
        return cross_entropy(products.amax(1) * self.input_scale, scores.detach().softmax(1))

    def fatigue_increase(self, event_fatigue: Tensor, replaced: Tensor, mask: Tensor) -> Tensor:
        """f' - f [B, A]: how much each of A augmentations raises the fatigue of the first candidate.

        `event_fatigue` [B, T] is that candidate's, and `replaced` [B, A, T] marks the events that it
        replaces. The interests stay fixed, so every replaced row of F is all ones, and MLP3 need only be run
        on one such row.
        """
        row = event_fatigue.new_ones(1, self.channels)
        if self.sizes.impressions:
            row[0, -1] = 0  # Shown and ignored.
        change = self.fatigue_mlp(self.cross(row)) - event_fatigue
        return (replaced * change[:, None]).sum(2) / mask.sum(1, keepdim=True).clamp(min=1)

    def exported(self, history: History, candidates: Items) -> dict[str, Tensor]:
        scores, fatigue, encoding = self.prediction(history, candidates)
        return {"score": scores, "fatigue": fatigue, "interest_weight": encoding.weights}

    def queries(self, history: History) -> Tensor:
        return self.retrieval(self.interests(self.events(history), history.mask)) * self.input_scale


def augment(mask: Tensor, repeats: Tensor, count: int, others: tuple[int, int] = (0, 0)) -> Tensor:
    """Section 3.4: choose the events that each of `count` augmentations replaces, as bool [B, count, T].

    Each replaces N events, where N is uniform from max(repeats, 1) to the length of the window. `others` is
    `Step.others`: it makes a history's draws the same however a step is split among processes.
    """

    def draws(*shape: int) -> Tensor:
        return torch.rand(len(mask) + sum(others), *shape, device=mask.device).narrow(0, others[0], len(mask))

    events = mask.sum(1, keepdim=True)
    fewest = repeats.sum(1, keepdim=True).clamp(min=1)
    number = fewest + (draws(count) * (events - fewest + 1)).long()
    keys = draws(count, mask.shape[1]) + ~mask[:, None] * 2
    # Pick the N events with the smallest random keys. On a CPU, NumPy sorts far faster than PyTorch.
    ordered = torch.from_numpy(np.sort(keys.numpy())) if keys.is_cpu else keys.sort(2).values
    return (keys <= ordered.gather(2, number[..., None] - 1)) & mask[:, None]
