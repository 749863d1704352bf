"""The smallest dot-product network, for tests of what the trainer and the catalogue do for that kind."""

from functools import cache

import torch

from tests.rankers.neural.logs import tastes, training
from wearout.io.read import read_log
from wearout.rankers.neural.network import SequenceNetwork
from wearout.rankers.neural.ranker import NeuralRanker
from wearout.rankers.neural.settings import SequenceSettings


class RunningMean(SequenceNetwork):
    def states(self, history):
        return self.events(history).cumsum(1) / torch.clamp(history.mask.float().cumsum(1), min=1)[..., None]


class Means(NeuralRanker):
    name = "means"
    network = f"{__name__}:RunningMean"
    settings_type = SequenceSettings


@cache
def fitted_means():
    log = read_log(tastes())
    settings = SequenceSettings(
        history_length=12, batch_size=64, learning_rate=0.02, epochs=3, shared_negatives=20
    )
    return log, Means.fit(training(log), settings)
