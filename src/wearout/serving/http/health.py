"""The reply of `/healthz` and `/readyz`."""

from typing import Literal, get_args

import msgspec

from wearout.serving.http.deployment import Deployment
from wearout.serving.state.health import StoreHealth

StoreProblem = Literal["unreachable", "refuses_writes", "failed_over", "lost_data"]
STORE_PROBLEMS: tuple[StoreProblem, ...] = get_args(StoreProblem)


class ArmHealth(msgspec.Struct):
    """The model and policy of one arm. The fields mean what those of the whole worker do."""

    model: str
    model_id: str | None
    new_model_refused: bool
    new_policy_refused: bool


class Health(msgspec.Struct, omit_defaults=True):
    """The state of one worker. It needs no token, so it leaves addresses and details to the log."""

    status: Literal["ok", "degraded"]
    """`degraded` while the store has a problem."""
    model: str
    model_id: str | None
    """The first 12 hexadecimal digits of the SHA-256 of the served model's manifest.json."""
    new_model_refused: bool
    """Whether the folder holds a model that is not being served. The log says why."""
    store_problems: list[StoreProblem] = []
    new_policy_refused: bool = False
    """Whether the policy file has an edit that is not in use. The log says why."""
    arms: dict[str, ArmHealth] = {}
    """In an experiment, each arm. `model` is then the first arm's, and a refusal is that of any arm."""


def health_of(deployment: Deployment) -> Health:
    """Report what is known already. It never waits for the store, so a slow one cannot stall ranking."""
    problems = store_problems(deployment.live.store_health)
    arms = {
        reranker.arm or "": ArmHealth(
            model=reranker.ranker.name,
            model_id=watcher.served.id if watcher else None,
            new_model_refused=watcher is not None and watcher.refusal is not None,
            new_policy_refused=reranker.policy_refusal is not None,
        )
        for reranker, watcher in deployment.watchers.items()
    }
    first = next(iter(arms.values()))
    return Health(
        status="degraded" if problems else "ok",
        model=first.model,
        model_id=first.model_id,
        new_model_refused=any(arm.new_model_refused for arm in arms.values()),
        store_problems=problems,
        new_policy_refused=any(arm.new_policy_refused for arm in arms.values()),
        arms=arms if deployment.experiment else {},
    )


def store_problems(health: StoreHealth) -> list[StoreProblem]:
    has: dict[StoreProblem, bool] = {
        "unreachable": not health.readable,
        "refuses_writes": health.readable and not health.writable,
        "failed_over": health.failed_over,
        "lost_data": health.data_lost,
    }
    return [problem for problem in STORE_PROBLEMS if has[problem]]
