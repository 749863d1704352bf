"""Running a command under `torchrun`: rank 0 runs it, and the other processes help to train its networks.

So the log is read once, and only one process writes checkpoints and outputs.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wearout.rankers.neural.training.distributed_jobs import Coordinator

coordinator: "Coordinator | None" = None
"""Set on rank 0 while the command runs under `torchrun`, and otherwise None."""


@contextmanager
def torchrun_processes() -> Iterator[bool]:
    """Yield whether this process should run the command. A worker yields False once its work is over."""
    global coordinator
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) < 2:
        yield True
        return
    from wearout.rankers.neural.training.distributed import ProcessGroup
    from wearout.rankers.neural.training.distributed_jobs import Coordinator, run_worker

    group = ProcessGroup.join()
    if group.rank:
        run_worker(group)
        yield False
        return
    coordinator = Coordinator(group)
    try:
        yield True
    finally:
        coordinator.shut_down()
        coordinator = None
