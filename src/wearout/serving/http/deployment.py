"""Opening what a worker serves: one model or an experiment's arms, with a watcher on each model folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wearout.errors import InputError
from wearout.io.options import ReadOptions
from wearout.rankers.bundle import is_upstream
from wearout.serving.arms.arm import arm_error
from wearout.serving.arms.live_experiment import LiveExperiment
from wearout.serving.gate.watcher import ModelWatcher
from wearout.serving.http.settings import ServerSettings
from wearout.serving.reranker import Reranker


@dataclass(frozen=True, eq=False)
class Deployment:
    """What a worker serves."""

    live: Reranker
    """It takes all requests."""
    watchers: dict[Reranker, ModelWatcher | None]
    """Each `Reranker` that ranks, which is `live` itself or each of its arms. `upstream` has no watcher."""

    @property
    def experiment(self) -> LiveExperiment | None:
        return self.live if isinstance(self.live, LiveExperiment) else None


def open_deployment(settings: ServerSettings, reading: ReadOptions, history: list[str] | None) -> Deployment:
    """Open the models and the store, load the files, and get ready to rank."""
    options: dict[str, Any] = {
        "history": history,
        "reading": reading,
        "keep_days": settings.keep_days,
        "expire_on_record": False,
        "memory": settings.memory,
        "spill_dir": settings.spill_dir,
    }
    if settings.arms:
        deployment = _open_experiment(settings, options)
    else:
        watcher = None if is_upstream(settings.model) else ModelWatcher(settings.model)
        model = watcher.served.ranker if watcher else settings.model
        live = Reranker(model, settings.store, settings.policy, **options)
        deployment = Deployment(live, {live: watcher})
    deployment.live.warm_up()
    for reranker, watcher in deployment.watchers.items():
        reranker.follow_tables(settings.reading)  # A worker's own `reading` has no tables.
        if watcher:
            watcher.start(reranker)
    return deployment


def _open_experiment(settings: ServerSettings, options: dict[str, Any]) -> Deployment:
    arms, watchers, scopes = [], [], dict[Path, str]()
    for arm in settings.arms:
        watcher = None
        if not is_upstream(arm.model):
            # Arms that share a folder must take and refuse its models together.
            scope = scopes.setdefault(Path(arm.model).expanduser().resolve(), arm.name)
            try:
                watcher = ModelWatcher(arm.model, scope)
            except InputError as error:
                raise arm_error(arm.name, "model", error) from None
        arms.append(replace(arm, model=watcher.served.ranker) if watcher else arm)
        watchers.append(watcher)
    live = LiveExperiment(arms, settings.store, experiment=settings.experiment, save_on_rank=False, **options)
    return Deployment(live, dict(zip(live.arms.values(), watchers, strict=True)))
