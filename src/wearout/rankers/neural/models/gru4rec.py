"""GRU4Rec: Hidasi et al., "Session-based Recommendations with Recurrent Neural Networks", ICLR 2016."""

from torch import Tensor, nn

from wearout.rankers.neural.baselines import Gru4RecSettings
from wearout.rankers.neural.models.layers import Dropout
from wearout.rankers.neural.models.recurrent import Gru
from wearout.rankers.neural.network import History, SequenceNetwork, Sizes, Step, sequence_scores


class Gru4RecNetwork(SequenceNetwork):
    any_length = True

    def __init__(self, settings: Gru4RecSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        self.gru, self.dropout = Gru(settings.width, settings.units), Dropout(settings.dropout)
        self.out = nn.Sequential(Dropout(settings.dropout), nn.Linear(settings.units, settings.width))

    def hidden(self, history: History, every: bool = True) -> Tensor:
        """The GRU's state after every slot, or only after the last."""
        return self.gru(self.dropout(self.events(history)) * self.input_scale, history.mask, every)

    def states(self, history: History) -> Tensor:
        return self.out(self.hidden(history))

    def queries(self, history: History) -> Tensor:
        return self.out(self.hidden(history, every=False))

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor | float]:
        if step.source is None:
            return super().training_scores(step)
        return sequence_scores(
            self.out(self.hidden(step.history).flatten(0, 1).index_select(0, step.source)), step
        ), 0.0
