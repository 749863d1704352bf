"""Running a fit, by default in a child process, because PyTorch and LightGBM crash together on macOS.

The child is a new interpreter that reads plain files and reports in JSON lines. Nothing is forked or pickled,
and the caller's script is not imported again.
"""

import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from wearout.errors import InputError
from wearout.rankers.neural.training import torchrun
from wearout.rankers.neural.training.corpus import Corpus, unlink_mapped

Weights = dict[str, np.ndarray]
"""A network's state, embeddings included, under PyTorch's names."""


@dataclass(frozen=True)
class TrainingJob:
    """What to train. It holds only JSON values, so that it can be sent to another process."""

    network: str
    """The import path of the network's class, as `module:Name`. `settings_type` has the same form."""
    settings_type: str
    settings: dict[str, Any]
    seed: int
    checkpoints: str | None
    deadline: float = math.inf
    """The `time.monotonic()` after which no new epoch starts. It is finite only if the user set a limit."""


@dataclass(frozen=True)
class Epoch:
    loss: float
    validation: float | None
    seconds: float
    """The time spent training, not counting validation."""


@dataclass(frozen=True, eq=False)
class FittedNetwork:
    """The result of a job: the ONNX graphs by name, the weights, and a record of the fit."""

    graphs: dict[str, bytes]
    weights: Weights
    dot_product: bool
    epochs: list[Epoch]
    peak_memory: int | None
    """The most bytes that the training process held, if the system reports it."""


ProgressCallback = Callable[[float, str | None], None]
"""Called with the fraction of the maximum number of steps that is done, and a note for the user or None."""


def run_job(job: TrainingJob, corpus: Corpus, start: Weights, report: ProgressCallback) -> FittedNetwork:
    """Run a job, from the weights `start` if there are any.

    It runs in this process if the caller has imported PyTorch and left its defaults alone, and otherwise in a
    child.
    """
    if torchrun.coordinator:
        return torchrun.coordinator.fit(job, corpus, start, report)
    probe = sys.modules["torch"].empty(0) if sys.modules.get("torch") else None
    ordinary = probe is not None and probe.is_cpu and probe.element_size() == 4 and not probe.is_inference()
    if ordinary and not (sys.platform == "darwin" and "lightgbm" in sys.modules):
        from wearout.rankers.neural.training.trainer import fit

        if corpus.folder:
            unlink_mapped(corpus.folder)
        return fit(job, corpus, start, report)
    return run_in_child(job, corpus, start, report)


@contextmanager
def job_folder(job: TrainingJob, corpus: Corpus, start: Weights) -> Iterator[Path]:
    """Write a job into a folder for `read_job`. A corpus that is already on disk is not copied."""
    from safetensors.numpy import save_file

    with ExitStack() as cleanup:
        folder = corpus.folder
        if folder is None:
            folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="wearout-")))
            corpus.save(folder)
        save_file(start, folder / "start.safetensors")
        (folder / "job.json").write_text(json.dumps(asdict(job)), encoding="utf-8")
        yield folder


def read_job(folder: Path) -> tuple[TrainingJob, Corpus, Weights]:
    from safetensors.numpy import load_file

    job = TrainingJob(**json.loads((folder / "job.json").read_bytes()))
    return job, Corpus.load(folder), load_file(folder / "start.safetensors")


def run_in_child(job: TrainingJob, corpus: Corpus, start: Weights, report: ProgressCallback) -> FittedNetwork:
    from safetensors.numpy import load_file

    with job_folder(job, corpus, start) as folder:
        command = [sys.executable, "-P", "-m", __name__, str(folder)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(Path(place).resolve()) for place in sys.path)
        }
        last: dict[str, Any] = {}
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment
        ) as child:
            try:
                for line in child.stdout or ():
                    last = json.loads(line)
                    if "done" in last:
                        report(last["done"], last["note"])
            except BaseException:
                child.kill()
                raise
        if "refused" in last:
            raise InputError(last["refused"])
        if "epochs" not in last:
            raise ChildProcessError(
                f"The process that trains the network ended with status {child.returncode}. If the machine "
                "ran out of memory, lower width, batch_size or history_length."
            )
        return FittedNetwork(
            graphs={path.stem: path.read_bytes() for path in sorted(folder.glob("*.onnx"))},
            weights=load_file(folder / "fitted.safetensors"),
            dot_product=last["dot_product"],
            epochs=[Epoch(**epoch) for epoch in last["epochs"]],
            peak_memory=last["peak_memory"],
        )


def _serve(folder: Path) -> None:
    """The child's entry point. If the parent dies, the next report hits a broken pipe, which ends it."""
    pipe = os.dup(1)
    os.dup2(2, 1)  # Send what libraries print to stderr, so that stdout carries only reports.

    def send(**message: Any) -> None:
        os.write(pipe, json.dumps(message).encode() + b"\n")

    from safetensors.numpy import save_file

    from wearout.rankers.neural.training.trainer import fit

    job, corpus, start = read_job(folder)
    unlink_mapped(folder)
    try:
        fitted = fit(job, corpus, start, lambda done, note: send(done=done, note=note))
    except InputError as error:
        send(refused=str(error))
        return
    for name, graph in fitted.graphs.items():
        (folder / f"{name}.onnx").write_bytes(graph)
    save_file(fitted.weights, folder / "fitted.safetensors")
    send(
        dot_product=fitted.dot_product,
        epochs=[asdict(epoch) for epoch in fitted.epochs],
        peak_memory=fitted.peak_memory,
    )


if __name__ == "__main__":
    try:
        _serve(Path(sys.argv[1]))
    except BrokenPipeError:
        shutil.rmtree(sys.argv[1], ignore_errors=True)  # The parent was killed, and cannot clear up.
    except KeyboardInterrupt:
        sys.exit(1)
