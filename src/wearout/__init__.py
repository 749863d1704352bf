"""User fatigue in recommenders: find it, rank with it in mind, serve the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wearout.errors import InputError
from wearout.runtime import forks as _forks  # noqa: F401 - It must see every fork, however early.

if TYPE_CHECKING:
    from wearout.api.abtest import abtest as abtest
    from wearout.api.compare import compare as compare
    from wearout.api.diagnose import diagnose as diagnose
    from wearout.api.diagnose import fatigue_metrics as fatigue_metrics
    from wearout.api.features import FEATURES as FEATURES
    from wearout.api.features import fatigue_features as fatigue_features
    from wearout.api.model import Model as Model
    from wearout.api.model import load as load
    from wearout.api.model import train as train
    from wearout.api.run import run as run
    from wearout.api.study import study as study
    from wearout.api.trial import trial as trial
    from wearout.api.tune import tune as tune
    from wearout.data.log import Log as Log
    from wearout.io.read import read_log as read_log
    from wearout.policies.policy import Policy as Policy
    from wearout.policies.rule import Rule as Rule
    from wearout.rankers.model_history import promote as promote
    from wearout.rankers.model_history import rollback as rollback
    from wearout.serving.arms.arm import ServedArm as ServedArm
    from wearout.serving.arms.live_experiment import LiveExperiment as LiveExperiment
    from wearout.serving.reranker import Reranker as Reranker
    from wearout.simulation.feed import simulate as simulate
    from wearout.simulation.loop import Arm as Arm

__version__ = "0.2.0"

# Imported on first use, so that `wearout --help` starts at once.
_PUBLIC = {
    "Log": "data.log",
    "read_log": "io.read",
    "diagnose": "api.diagnose",
    "fatigue_metrics": "api.diagnose",
    "abtest": "api.abtest",
    "fatigue_features": "api.features",
    "train": "api.model",
    "load": "api.model",
    "Model": "api.model",
    "compare": "api.compare",
    "study": "api.study",
    "tune": "api.tune",
    "run": "api.run",
    "simulate": "simulation.feed",
    "trial": "api.trial",
    "Arm": "simulation.loop",
    "Reranker": "serving.reranker",
    "LiveExperiment": "serving.arms.live_experiment",
    "ServedArm": "serving.arms.arm",
    "Policy": "policies.policy",
    "Rule": "policies.rule",
    "FEATURES": "api.features",
    "rollback": "rankers.model_history",
    "promote": "rankers.model_history",
}
__all__ = ["InputError", *_PUBLIC]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'wearout' has no attribute '{name}'")
    return getattr(import_module(f"wearout.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return __all__
