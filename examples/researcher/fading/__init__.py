"""The ranker and its settings. PyTorch stays out of this module, so that a server needs none."""

from pydantic import Field

from wearout.extend import NetworkSettings, NeuralRanker


class FadingSettings(NetworkSettings):
    half_life_hours: float = Field(24, gt=0, description="How fast an impression is forgotten.")


class Fading(NeuralRanker):
    network = "fading.network:FadingNetwork"
    settings_type = FadingSettings
