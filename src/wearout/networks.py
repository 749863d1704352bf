"""What another package needs to write a network in PyTorch. `wearout.extend` makes a ranker of it."""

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
