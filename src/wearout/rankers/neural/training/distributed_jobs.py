"""How the first process under `torchrun` hands each fit to the others."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from wearout.rankers.neural.training import trainer
from wearout.rankers.neural.training.corpus import Corpus, unlink_mapped
from wearout.rankers.neural.training.distributed import ProcessGroup
from wearout.rankers.neural.training.process import (
    FittedNetwork,
    ProgressCallback,
    TrainingJob,
    Weights,
    job_folder,
    read_job,
)

_BYTES_AT_ONCE = 1 << 24


class Coordinator:
    def __init__(self, group: ProcessGroup):
        self.group = group
        self._waiting = True
        """Whether the others are waiting for an order, and not inside a fit that this process has left."""

    def fit(
        self, job: TrainingJob, corpus: Corpus, start: Weights, report: ProgressCallback
    ) -> FittedNetwork:
        if not self._waiting:
            raise ChildProcessError(
                "The other processes are still in a fit that failed. Run the command again."
            )
        trainer.choose_device(job.settings["device"])  # Refuses while the others still wait.
        with job_folder(job, corpus, start) as folder:
            self._waiting = False
            sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
            self.group.broadcast_json({"folder": str(folder), "sizes": sizes})
            with _shared_folder(self.group, folder, sizes):
                pass
            unlink_mapped(folder)
        try:
            trained = trainer.train(job, corpus, start, report, self.group)
        except trainer.DivergedError:
            self._waiting = True
            raise
        self._waiting = True
        return trained.exported()

    def shut_down(self) -> None:
        if self._waiting:
            with suppress(RuntimeError):  # They have been stopped already.
                self.group.broadcast_json(None)
            self.group.leave()


def run_worker(group: ProcessGroup) -> None:
    """Take part in each fit that the leader orders."""
    while message := group.broadcast_json(None):
        with _shared_folder(group, Path(message["folder"]), message["sizes"]) as folder:
            job, corpus, start = read_job(folder)
        with suppress(trainer.DivergedError):  # The leader reports it.
            trainer.train(job, corpus, start, lambda *_: None, group)
    group.leave()


@contextmanager
def _shared_folder(group: ProcessGroup, folder: Path, sizes: dict[str, int]) -> Iterator[Path]:
    """The leader's `folder`, or a copy where it cannot be seen. No process leaves the block before all do."""
    lacking = not _is_visible(folder, sizes)
    with TemporaryDirectory(prefix="wearout-", ignore_cleanup_errors=True) as name:
        own = Path(name) if lacking else folder
        if group.all_reduce(torch.tensor(int(lacking))):
            for file, size in sizes.items():
                _send(group, own / Path(file).name, size, keep=lacking)
        yield own
        group.all_reduce(torch.zeros(1))


def _is_visible(folder: Path, sizes: dict[str, int]) -> bool:
    try:
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except OSError:
        return False


def _send(group: ProcessGroup, path: Path, size: int, keep: bool) -> None:
    with path.open("wb" if keep else "rb") as file:
        for done in range(0, size, _BYTES_AT_ONCE):
            piece = bytearray(min(size - done, _BYTES_AT_ONCE))
            if not group.rank:
                file.readinto(piece)  # type: ignore[attr-defined]
            group.broadcast([torch.frombuffer(piece, dtype=torch.uint8)])
            if keep:
                file.write(piece)
