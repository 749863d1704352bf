"""The classes that another package needs to add a ranker. Unlike `wearout.networks`, it needs no PyTorch."""

from wearout.features.batch import Batch
from wearout.rankers.base import Ranker, Settings, Training
from wearout.rankers.neural.ranker import NeuralRanker
from wearout.rankers.neural.settings import NetworkSettings, SequenceSettings

__all__ = ["Batch", "NetworkSettings", "NeuralRanker", "Ranker", "SequenceSettings", "Settings", "Training"]
