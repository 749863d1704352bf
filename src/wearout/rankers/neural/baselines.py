"""The rankers and settings of FRec's 13 baselines. Their PyTorch definitions are in `models`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from wearout.rankers.neural.ranker import NeuralRanker
from wearout.rankers.neural.settings import NetworkSettings, SequenceSettings, Widths

Hidden = Annotated[Widths, Field(description="The hidden layers of the predictor.")]
AttentionWidth = Annotated[int, Field(ge=1, le=1024, description="The hidden layer of the attention's MLP.")]

Interests = Annotated[int, Field(ge=1, le=64, description="The number of interests, K.")]
Iterations = Annotated[int, Field(ge=2, le=16, description="Rounds of dynamic routing.")]
DropoutRate = Annotated[float, Field(ge=0, lt=1, description="The share of values that dropout zeroes.")]


class DinSettings(NetworkSettings):
    attention_width: AttentionWidth = 36
    hidden: Hidden = (100, 64)


class DienSettings(NetworkSettings):
    auxiliary_weight: float = Field(1.0, ge=0, description="The weight of the next-click loss.")
    attention_hidden: Widths = Field((80, 40), description="The hidden layers of the attention's MLP.")
    auxiliary_hidden: Widths = Field((100, 50), description="The hidden layers of the next-click MLP.")
    hidden: Hidden = (100, 64)


class Gru4RecSettings(SequenceSettings):
    units: int = Field(100, ge=1, le=2048, description="The size of the GRU's state.")
    dropout: DropoutRate = 0.2


class TransformerSettings(NetworkSettings):
    layers: int = Field(2, ge=1, le=16, description="The number of self-attention layers.")
    heads: int = Field(1, ge=1, description="Attention heads. They must divide `width`.")
    dropout: DropoutRate = 0.2

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        return self


class SasRecSettings(TransformerSettings, SequenceSettings):
    pass


class AdaMctSettings(TransformerSettings):
    kernel_width: int = Field(3, ge=1, le=100, description="The events that a convolution spans.")
    reduction: int = Field(2, ge=1, description="The squeeze-excitation bottleneck's reduction ratio.")


class CaserSettings(NetworkSettings):
    history: Literal["shown", "clicks"] = Field(
        "clicks", description=NetworkSettings.model_fields["history"].description
    )
    span: int = Field(5, ge=1, le=32, description="How many of the newest events are convolved.")
    horizontal_filters: int = Field(16, ge=1, le=1024, description="Filters of each height from 1 to `span`.")
    vertical_filters: int = Field(
        4, ge=1, le=64, description="Filters that each sum the events with weights."
    )
    dropout: DropoutRate = 0.2


class SliRecSettings(NetworkSettings):
    attention_hidden: Widths = Field((80, 40), description="The attention and mixture MLPs' layers.")
    hidden: Hidden = (100, 64)


class ClsrSettings(NetworkSettings):
    attention_width: AttentionWidth = 36
    recent: int = Field(3, ge=1, description="How many of the newest events form the short-term proxy.")
    contrast_weight: float = Field(0.1, ge=0, description="The weight of the contrastive loss.")
    margin: float = Field(1.0, ge=0, description="The margin of the contrastive triplets.")
    discrepancy_weight: float = Field(
        0.01,
        ge=0,
        description="The weight of the loss that keeps a user's two vectors apart.",
    )
    hidden: Hidden = (100, 64)


class SumSettings(SequenceSettings):
    interests: Interests = 4
    hidden: Hidden = (100, 64)


class ComiRecDrSettings(NetworkSettings):
    interests: Interests = 4
    iterations: Iterations = 3


class ComiRecSaSettings(NetworkSettings):
    interests: Interests = 4
    attention_width: AttentionWidth = 64


class MgnmSettings(NetworkSettings):
    interests: Interests = 4
    iterations: Iterations = 3
    layers: int = Field(2, ge=1, le=8, description="Graph convolutions. Each adds a level of interests.")
    sparsity: float = Field(0.01, ge=0, description="The weight of the L1 penalty on the graph's mean edge.")


class Din(NeuralRanker):
    name = "din"
    network = "wearout.rankers.neural.models.din:DinNetwork"
    settings_type = DinSettings


class Dien(NeuralRanker):
    name = "dien"
    network = "wearout.rankers.neural.models.dien:DienNetwork"
    settings_type = DienSettings


class Gru4Rec(NeuralRanker):
    name = "gru4rec"
    network = "wearout.rankers.neural.models.gru4rec:Gru4RecNetwork"
    settings_type = Gru4RecSettings


class SasRec(NeuralRanker):
    name = "sasrec"
    network = "wearout.rankers.neural.models.sasrec:SasRecNetwork"
    settings_type = SasRecSettings


class AdaMct(NeuralRanker):
    name = "adamct"
    network = "wearout.rankers.neural.models.adamct:AdaMctNetwork"
    settings_type = AdaMctSettings


class Caser(NeuralRanker):
    name = "caser"
    network = "wearout.rankers.neural.models.caser:CaserNetwork"
    settings_type = CaserSettings


class SliRec(NeuralRanker):
    name = "sli-rec"
    network = "wearout.rankers.neural.models.sli_rec:SliRecNetwork"
    settings_type = SliRecSettings


class Clsr(NeuralRanker):
    name = "clsr"
    network = "wearout.rankers.neural.models.clsr:ClsrNetwork"
    settings_type = ClsrSettings


class Sum(NeuralRanker):
    name = "sum"
    network = "wearout.rankers.neural.models.sum:SumNetwork"
    settings_type = SumSettings


class ComiRecDr(NeuralRanker):
    name = "comirec-dr"
    network = "wearout.rankers.neural.models.comirec:RoutingNetwork"
    settings_type = ComiRecDrSettings


class ComiRecSa(NeuralRanker):
    name = "comirec-sa"
    network = "wearout.rankers.neural.models.comirec:SelfAttentiveNetwork"
    settings_type = ComiRecSaSettings


class Mgnm(NeuralRanker):
    name = "mgnm"
    network = "wearout.rankers.neural.models.mgnm:MgnmNetwork"
    settings_type = MgnmSettings


class Dfn(NeuralRanker):
    name = "dfn"
    network = "wearout.rankers.neural.models.dfn:DfnNetwork"
    settings_type = DinSettings
