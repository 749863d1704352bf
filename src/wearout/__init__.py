"""User fatigue in recommenders: find it, rank with it in mind, serve the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wearout.errors import InputError

if TYPE_CHECKING:
    from wearout.logs.log import Log as Log
    from wearout.logs.read import read_log as read_log
    from wearout.policies.policy import Policy as Policy
    from wearout.serving.reranker import Reranker as Reranker
    from wearout.simulation.feed import simulate as simulate
    from wearout.simulation.loop import Arm as Arm
    from wearout.workflows.abtest import abtest as abtest
    from wearout.workflows.compare import compare as compare
    from wearout.workflows.diagnose import diagnose as diagnose
    from wearout.workflows.diagnose import fatigue_metrics as fatigue_metrics
    from wearout.workflows.features import FEATURES as FEATURES
    from wearout.workflows.features import fatigue_features as fatigue_features
    from wearout.workflows.model import Model as Model
    from wearout.workflows.model import load as load
    from wearout.workflows.model import train as train
    from wearout.workflows.run import run as run
    from wearout.workflows.study import study as study
    from wearout.workflows.trial import trial as trial
    from wearout.workflows.tune import tune as tune

__version__ = "0.1.0"

# Imported on first use, so that `wearout --help` starts at once.
_PUBLIC = {
    "Log": "logs.log",
    "read_log": "logs.read",
    "diagnose": "workflows.diagnose",
    "fatigue_metrics": "workflows.diagnose",
    "abtest": "workflows.abtest",
    "fatigue_features": "workflows.features",
    "train": "workflows.model",
    "load": "workflows.model",
    "Model": "workflows.model",
    "compare": "workflows.compare",
    "study": "workflows.study",
    "tune": "workflows.tune",
    "run": "workflows.run",
    "simulate": "simulation.feed",
    "trial": "workflows.trial",
    "Arm": "simulation.loop",
    "Reranker": "serving.reranker",
    "Policy": "policies.policy",
    "FEATURES": "workflows.features",
}
__all__ = ["InputError", *_PUBLIC]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'wearout' has no attribute '{name}'")
    return getattr(import_module(f"wearout.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return __all__
