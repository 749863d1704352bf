"""A command under `torchrun`: the first process runs it, and the others share the steps of its networks.

So the log is read once, and only one process writes checkpoints and outputs.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wearout.rankers.neural.training.distributed_jobs import Coordinator

coordinator: "Coordinator | None" = None
"""Set in the first process, while the others wait for work."""


@contextmanager
def torchrun_processes() -> Iterator[bool]:
    """Yield whether this process should run the command. One that should not has done its share by then."""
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
