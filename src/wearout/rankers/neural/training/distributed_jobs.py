"""How the first process under `torchrun` hands each fit to the others."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from wearout.rankers.neural.training import trainer
from wearout.rankers.neural.training.corpus import Corpus, unlink_mapped
from wearout.rankers.neural.training.distributed import Team
from wearout.rankers.neural.training.process import Fitted, Job, Report, Weights, job_folder, read_job

_BYTES_AT_ONCE = 1 << 24


class Leader:
    def __init__(self, team: Team):
        self.team = team
        self._waiting = True
        """Whether the others are waiting for an order, and not inside a fit that this process has left."""

    def fit(self, job: Job, corpus: Corpus, start: Weights, report: Report) -> Fitted:
        if not self._waiting:
            raise ChildProcessError(
                "The other processes are still in a fit that failed. Run the command again."
            )
        trainer.choose_device(job.settings["device"])  # Refuses while the others still wait.
        with job_folder(job, corpus, start) as folder:
            self._waiting = False
            sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
            self.team.tell({"folder": str(folder), "sizes": sizes})
            with _files(self.team, folder, sizes):
                pass
            unlink_mapped(folder)
        try:
            trained = trainer.train(job, corpus, start, report, self.team)
        except trainer.DivergedError:
            self._waiting = True
            raise
        self._waiting = True
        return trained.exported()

    def dismiss(self) -> None:
        if self._waiting:
            with suppress(RuntimeError):  # They have been stopped already.
                self.team.tell(None)
            self.team.leave()


def follow(team: Team) -> None:
    """Take part in each fit that the leader orders."""
    while order := team.tell(None):
        with _files(team, Path(order["folder"]), order["sizes"]) as folder:
            job, corpus, start = read_job(folder)
        with suppress(trainer.DivergedError):  # The leader reports it.
            trainer.train(job, corpus, start, lambda *_: None, team)
    team.leave()


@contextmanager
def _files(team: Team, folder: Path, sizes: dict[str, int]) -> Iterator[Path]:
    """The leader's `folder`, or a copy where it cannot be seen. No process leaves the block before all do."""
    lacking = not _is_visible(folder, sizes)
    with TemporaryDirectory(prefix="wearout-", ignore_cleanup_errors=True) as name:
        own = Path(name) if lacking else folder
        if team.add_up(torch.tensor(int(lacking))):
            for file, size in sizes.items():
                _send(team, own / Path(file).name, size, keep=lacking)
        yield own
        team.add_up(torch.zeros(1))


def _is_visible(folder: Path, sizes: dict[str, int]) -> bool:
    try:
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except OSError:
        return False


def _send(team: Team, path: Path, size: int, keep: bool) -> None:
    with path.open("wb" if keep else "rb") as file:
        for done in range(0, size, _BYTES_AT_ONCE):
            piece = bytearray(min(size - done, _BYTES_AT_ONCE))
            if not team.rank:
                file.readinto(piece)  # type: ignore[attr-defined]
            team.copy_leaders([torch.frombuffer(piece, dtype=torch.uint8)])
            if keep:
                file.write(piece)
