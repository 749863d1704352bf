"""The classes that another package needs to write a network in PyTorch. See also `wearout.extend`."""

from wearout.rankers.neural.network import (
    DotNetwork,
    History,
    Items,
    Network,
    Predictor,
    SequenceNetwork,
    Sizes,
    Step,
    masked_softmax,
)

__all__ = [
    "DotNetwork",
    "History",
    "Items",
    "Network",
    "Predictor",
    "SequenceNetwork",
    "Sizes",
    "Step",
    "masked_softmax",
]
