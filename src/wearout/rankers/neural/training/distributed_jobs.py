"""Under `torchrun`, rank 0 sends each training job to the other processes, and they join in."""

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
    """Rank 0's side: it runs the user's command, and starts each fit on the workers."""

    def __init__(self, group: ProcessGroup):
        self.group = group
        self._waiting = True
        """Whether the workers are waiting for a job. False if they are stuck in a fit that failed here."""

    def fit(
        self, job: TrainingJob, corpus: Corpus, start: Weights, report: ProgressCallback
    ) -> FittedNetwork:
        if not self._waiting:
            raise ChildProcessError(
                "The other processes are still in a fit that failed. Run the command again."
            )
        trainer.choose_device(job.settings["device"])  # Fail early, before the workers have started.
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
        """Tell the workers to exit."""
        if self._waiting:
            with suppress(RuntimeError):  # torchrun may have stopped them already.
                self.group.broadcast_json(None)
            self.group.leave()


def run_worker(group: ProcessGroup) -> None:
    """Take part in each fit that the coordinator starts, until it shuts down."""
    while message := group.broadcast_json(None):
        with _shared_folder(group, Path(message["folder"]), message["sizes"]) as folder:
            job, corpus, start = read_job(folder)
        with suppress(trainer.DivergedError):  # The coordinator reports it.
            trainer.train(job, corpus, start, lambda *_: None, group)
    group.leave()


@contextmanager
def _shared_folder(group: ProcessGroup, folder: Path, sizes: dict[str, int]) -> Iterator[Path]:
    """Yield rank 0's `folder`, or a local copy on a machine that cannot see it.

    No process leaves the block before all have finished it, so the folder may then be deleted.
    """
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
    """Broadcast one file from rank 0. The processes that `keep` it write it to `path`."""
    with path.open("wb" if keep else "rb") as file:
        for done in range(0, size, _BYTES_AT_ONCE):
            piece = bytearray(min(size - done, _BYTES_AT_ONCE))
            if not group.rank:
                file.readinto(piece)  # type: ignore[attr-defined]
            group.broadcast([torch.frombuffer(piece, dtype=torch.uint8)])
            if keep:
                file.write(piece)
