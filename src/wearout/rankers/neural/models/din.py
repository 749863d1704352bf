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
        """[B, C, d]. The weights go through no softmax, so their sum keeps the strength of the interest."""
        x, scale = self.events(history), self.input_scale  # Or x * e would be tiny beside x and e.
        return self.attention(x * scale, candidates.vectors * scale, history.mask) @ x

    def forward(self, history: History, candidates: Items) -> Tensor:
        return self.predictor(self.interest(history, candidates), candidates.vectors)
