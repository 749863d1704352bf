"""The settings that all networks share, and FRec's own."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from wearout.rankers.base import Settings
from wearout.runtime.settings import comma_separated

Widths = Annotated[tuple[PositiveInt, ...], BeforeValidator(comma_separated), Field(min_length=1)]
"""The sizes of some layers; on a command line, `100,64`."""
Anneal = Annotated[
    bool, Field(description="Lower the step size during each epoch, to a twentieth at its end.")
]
HistoryLength = Annotated[int, Field(ge=1, le=2000, description="The most events that a history holds, L.")]
Shrinkage = Annotated[
    float,
    Field(ge=0, description="On impression logs, this over the number of training clicks is added to `l2`."),
]


class NetworkSettings(Settings):
    paper_values: ClassVar[dict[str, Any]] = {"learning_rate": 1e-3, "anneal": False, "shrinkage": 0}
    """The FRec paper's values, wherever some network's default differs from them."""

    preset: Literal["default", "paper"] = Field(
        "default", description="'paper' gives the FRec paper's values to the settings that you do not set."
    )
    width: int = Field(40, ge=2, le=1024, description="The size of an item's vector, d.")
    category_width: int = Field(
        8, ge=0, description="How much of `width` the category takes, if there is one."
    )
    history_length: HistoryLength = 100
    history: Literal["shown", "clicks"] = Field(
        "shown", description="On impression logs: everything shown, marked clicked or not, or only clicks."
    )
    negatives: int = Field(4, ge=1, le=10_000, description="Negatives for each positive in training.")
    sampler: Literal["popularity", "uniform"] = Field(
        "popularity", description="How training negatives are drawn on a click-only log."
    )
    popularity_correction: bool = Field(
        True, description="Add back each item's log sampling rate, after training against popular negatives."
    )
    id_dropout: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The share of items that a step treats as unseen: 0.2, or 0.02 with only clicks.",
    )
    init_scale: float = Field(0.05, gt=0, description="The standard deviation of new embeddings.")
    epochs: int = Field(20, ge=1, description="The most passes over the training rows.")
    patience: int = Field(2, ge=1, description="Stop after this many epochs with no better validation score.")
    stop_on: Literal["auc", "mrr"] = Field("auc", description="The validation score on a click-only log.")
    validation_negatives: int = Field(9, ge=1, le=10_000, description="Negatives for each validation click.")
    validation_examples: int = Field(50_000, ge=1, description="About how many examples validate an epoch.")
    batch_size: int = Field(500, ge=2, description="Examples in a step; fewer on a small log.")
    learning_rate: float = Field(3e-3, gt=0, le=1, description="Adam's step size.")
    anneal: Anneal = False
    l2: float = Field(1e-6, ge=0, description="The L2 penalty on weights, and on the embeddings in a step.")
    shrinkage: Shrinkage = 0
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N.")
    threads: int | None = Field(
        None, ge=1, le=1024, description="PyTorch's threads: 2, or 1 under torchrun. It changes the rounding."
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return cls.paper_values | values if values.get("preset") == "paper" else values

    @model_validator(mode="after")
    def _check_category_width(self) -> Self:
        if self.category_width >= self.width:
            raise ValueError(f"category_width ({self.category_width}) must be less than width ({self.width})")
        return self


class SequenceSettings(NetworkSettings):
    """For networks that, on a click-only log, train on every position of a sequence in one pass."""

    stride: int | None = Field(
        None,
        ge=1,
        description="Events between the ends of a user's training windows. Default: history_length.",
    )
    shared_negatives: int = Field(
        0, ge=0, description="If above 0, one set of this many negatives serves all positives of a step."
    )


class FrecSettings(NetworkSettings):
    interests: int = Field(4, ge=1, le=64, description="The number of interests, K.")
    window: int = Field(40, ge=1, le=500, description="How many recent events can cause fatigue, T.")
    cross_layers: int = Field(2, ge=1, le=8, description="The number of cross layers, C.")
    channels: Widths = Field((20, 40), description="The channels of each causal convolution.")
    kernel_width: int = Field(5, ge=1, le=100, description="The events that a convolution spans.")
    hidden: Widths = Field((100, 64), description="The hidden layers of the predictor, MLP4.")
    alpha: float = Field(0.4, ge=0, description="The weight of the contrastive loss; 0 is the ablation.")
    augmentations: int = Field(4, ge=1, le=64, description="Augmented windows for each example.")
    anchor: float = Field(
        0.1, ge=0, description="The weight of the penalty on f squared, which stops its drift."
    )
    fusion: bool = Field(True, description="False takes the mean of the interests (an ablation).")
    fatigue_gates: bool = Field(True, description="False uses a plain GRU (an ablation).")
    cross: bool = Field(True, description="False uses dense layers for cross layers (an ablation).")
    fused: bool = Field(True, description="Train with compiled kernels on a CPU. False is plain PyTorch.")


class FrecPlusSettings(FrecSettings):
    paper_values = FrecSettings.paper_values | {"history_length": 100, "window": 40, "alpha": 0.4}

    history_length: HistoryLength = 200
    learning_rate: float = Field(0.01, gt=0, le=1, description="Adam's step size at the start of an epoch.")
    anneal: Anneal = True
    shrinkage: Shrinkage = 150
    window: int = Field(10, ge=1, le=500, description="How many recent events FRec's own layers read, T.")
    alpha: float = Field(0, ge=0, description="The weight of FRec's contrastive loss.")
    time: bool = Field(True, description="False hides the events' times, and leaves their order.")
    counts: bool = Field(True, description="Count the events like the candidate, under several decays.")
    content: bool = Field(True, description="Read the items' `embedding`, if the log has one.")
    context: bool = Field(True, description="Read `base_score`, `surface` and the `--by` columns, if any.")
