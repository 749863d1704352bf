"""Small simulated logs, and rankers that misbehave on request."""

import os
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from pydantic import Field

from wearout.rankers.base import Ranker, Settings
from wearout.rankers.registry import RANKERS
from wearout.simulation.feed import simulate

TINY = {"epochs": 1, "history_length": 8, "width": 12, "category_width": 4, "batch_size": 256}
"""For any network."""


@cache
def feed(**changes):
    settings = {"rows": 9000, "catalogue": 40, "new_items_per_day": 0, "click_rate": 0.2, "sessions": 5}
    return simulate(**settings | changes).frame


@cache
def clicks():
    return feed().filter(pl.col("clicked") == 1).select("user_id", "item_id", "category", "timestamp")


class NoisySettings(Settings):
    noise: float = Field(0.5, ge=0)
    fail_at_seed: int | None = None
    spoilt: bool = False


class Noisy(Ranker):
    """An item's log clicks, plus noise that follows from the seed and the item."""

    name = "noisy"
    settings_type = NoisySettings
    fits = []  # noqa: RUF012

    def __init__(self, settings, seed):
        super().__init__(settings)
        self.seed = seed

    @classmethod
    def check(cls, log):
        pass

    @classmethod
    def fit(cls, training, settings):
        if len(cls.fits) == int(os.environ.get("KILL_AFTER_FITS", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        cls.fits.append((training.seed, settings.noise))
        if training.seed == settings.fail_at_seed:
            raise MemoryError("no room for <b>50%</b>")
        return cls(settings, training.seed)

    def score(self, batch):
        noise = np.sin(batch.candidates.item % 1009 * (1.0 + self.seed)) * self.settings.noise
        known = np.log1p(batch.item_rates(self.settings.retention).clicks.astype(float))
        return known + noise + (np.nan if self.settings.spoilt else 0)

    def save(self, folder):
        return {"seed": self.seed}

    @classmethod
    def load(cls, folder, settings, inputs, state):
        return cls(settings, state["seed"])


_PLACE = {"noisy": f"{__name__}:Noisy"}


@pytest.fixture
def fits(monkeypatch):
    """Registers `noisy`, and gives the (seed, noise) of each of its fits."""
    monkeypatch.setitem(RANKERS, "noisy", _PLACE["noisy"])
    monkeypatch.setattr(Noisy, "fits", [])
    return Noisy.fits


def killed_after(count, *arguments):
    """Runs the command in a process that dies by SIGKILL once `noisy` has been fitted `count` times."""
    script = f"from wearout import cli, rankers; rankers.registry.RANKERS.update({_PLACE}); cli.main()"
    ended = subprocess.run(
        [sys.executable, "-c", f"import wearout.rankers.registry; {script}", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"KILL_AFTER_FITS": str(count)},
        capture_output=True,
    )
    assert ended.returncode == -signal.SIGKILL, ended.stderr.decode()
