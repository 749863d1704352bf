"""The `cap` ranker: the upstream order, with a frequency cap and a cooldown."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, TypeAdapter

from wearout.data.log import Log
from wearout.features.batch import Batch
from wearout.policies.engine import PolicyEngine
from wearout.policies.policy import Policy
from wearout.rankers.base import Ranker, Training
from wearout.rankers.effects import training_diagnosis
from wearout.rankers.rules.upstream import Upstream, UpstreamSettings


class CapSettings(UpstreamSettings):
    cap: int | None = Field(
        None, ge=1, description="Impressions allowed. With no cap or cooldown, the diagnosis chooses."
    )
    cap_minutes: float = Field(Policy.cap_minutes, gt=0, description="The window of the cap.")
    cooldown_minutes: float | None = Field(None, gt=0, description="The least time between two impressions.")


class CapRanker(Ranker):
    """Items that the rule holds back score below all others, the least often shown first."""

    name = "cap"
    settings_type = CapSettings

    def __init__(self, settings: CapSettings, upstream: Upstream, policy: Policy):
        super().__init__(settings, upstream.inputs)
        self.upstream, self.policy, self._engine = upstream, policy, PolicyEngine(policy)

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        return log.columns & {"base_score"}

    @classmethod
    def fit(cls, training: Training, settings: CapSettings) -> Self:
        policy = Policy(settings.cap, settings.cap_minutes, settings.cooldown_minutes)
        if policy == Policy() and (
            suggested := training_diagnosis(training, settings.retention).caps.suggested
        ):
            cap = suggested.cap
            policy = Policy(
                cap.showings, cap.window_minutes or Policy.cap_minutes, cap.cooldown_minutes or None
            )
        return cls(settings, Upstream.fit(training, settings), policy)

    @property
    def memory(self) -> int:
        return max(self.settings.retention, self.policy.memory)

    def score(self, batch: Batch) -> np.ndarray:
        parts = self.explain(batch)
        scores, held = parts["upstream"], parts["held_back"]
        # Upstream scores are never negative. A held item's is squashed into [0, 1) and moved below zero.
        return np.where(held > 0, scores / (1 + scores) - held - 1, scores)

    def explain(self, batch: Batch) -> dict[str, np.ndarray]:
        """`held_back` is 0 for an item that may be shown, else its impressions in the rule's window."""
        rows = np.arange(len(batch) + 1)  # Each candidate is a slate of its own.
        _, tiredness = self._engine.evaluate(batch, rows, rows[:-1], None, within_slates=False)
        held = np.zeros(len(batch)) if tiredness is None else tiredness[0].astype(np.float32)
        return {"upstream": self.upstream(batch, self.settings.retention), "held_back": held}

    def save(self, folder: Path) -> dict[str, Any]:
        policy = {name: getattr(self.policy, name) for name in ("cap", "cap_minutes", "cooldown_minutes")}
        return {"upstream": asdict(self.upstream), "policy": policy}

    @classmethod
    def load(cls, folder: Path, settings: CapSettings, inputs: frozenset[str], state: dict[str, Any]) -> Self:
        return cls(
            settings, TypeAdapter(Upstream).validate_python(state["upstream"]), Policy(**state["policy"])
        )
