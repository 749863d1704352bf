"""DIN: Zhou et al., "Deep Interest Network for Click-Through Rate Prediction", KDD 2018."""

from torch import Tensor

from wearout.rankers.neural.baselines import DinSettings
from wearout.rankers.neural.models.attention import ActivationUnit
from wearout.rankers.neural.models.layers import DicePredictor
from wearout.rankers.neural.network import History, Items, Network, Sizes


class DinNetwork(Network):
    any_length = True

    def __init__(self, settings: DinSettings, sizes: Sizes, extra: int = 0):
        super().__init__(settings, sizes)
        self.attention = ActivationUnit(settings.width, (settings.attention_width,))
        self.predictor = DicePredictor(settings.width, settings.hidden, extra)

    def interest(self, history: History, candidates: Items) -> Tensor:
        """The weighted sum of the events, [B, C, d]. With no softmax, it keeps the interest's strength."""
        x, scale = self.events(history), self.input_scale  # Unscaled, x * e would be tiny next to x and e.
        return self.attention(x * scale, candidates.vectors * scale, history.mask) @ x

    def forward(self, history: History, candidates: Items) -> Tensor:
        return self.predictor(self.interest(history, candidates), candidates.vectors)
