"""The simulator's compiled entry points. The open loop and the visit-by-visit calls share their steps."""

from typing import Any

import numpy as np
from numba import types

from wearout.runtime.compiled import kernel, reads, writes
from wearout.simulation.model.production import retrieve, sort_best_first
from wearout.simulation.model.records import (
    CANDIDATE,
    EXPOSURE,
    ITEM,
    NONE,
    PARAMETERS,
    ROW,
    STOCK,
    USER,
    USER_STATE,
)
from wearout.simulation.model.response import forget, respond
from wearout.simulation.model.schedule import schedule_first_visit

_WORLD = (reads(PARAMETERS), reads(ITEM), reads(STOCK, 2), reads(np.int64), reads(USER))
_STATE = (writes(USER_STATE), writes(EXPOSURE))


@kernel(*_WORLD, *_STATE, writes(CANDIDATE), writes(ROW))
def run_open_loop(
    parameters: Any, items: Any, stock: Any, strata: Any, users: Any,
    states: Any, memory: Any, candidates: Any, out: Any,
) -> int:  # fmt: skip
    """Run the visits of `users` under the production ranker. Returns the rows written; -1 if `out` is full.

    `states` holds a zeroed record for each user. `memory` and `candidates` are scratch space.
    """
    given, written = parameters[0], 0
    for index in range(len(users)):
        user, state = users[index], states[index]
        for slot in range(len(memory)):
            forget(memory[slot])
        schedule_first_visit(given, user, state)
        while state.time != NONE:
            retrieved = retrieve(given, items, stock, strata, user, state, memory, candidates)
            count = min(retrieved, given.slate_length[state.surface])
            if written + count > len(out):
                return -1
            sort_best_first(candidates, retrieved, count)
            respond(given, items, user, state, memory, candidates, count, out[written:])
            written += count
    return written


@kernel(reads(PARAMETERS), reads(USER), writes(USER_STATE))
def schedule_first_visits(parameters: Any, users: Any, states: Any) -> None:
    """Move each user's state to their first visit after its time."""
    for index in range(len(users)):
        schedule_first_visit(parameters[0], users[index], states[index])


@kernel(*_WORLD, types.int64, *_STATE, writes(CANDIDATE))
def retrieve_for(
    parameters: Any, items: Any, stock: Any, strata: Any, users: Any,
    user: int, states: Any, memory: Any, out: Any,
) -> int:  # fmt: skip
    """Write the candidates for a user's next visit, production's best first. Returns their number."""
    count = retrieve(parameters[0], items, stock, strata, users[user], states[user], memory, out)
    sort_best_first(out, count, count)
    return count


@kernel(reads(PARAMETERS), reads(ITEM), reads(USER), *_STATE, reads(CANDIDATE), writes(ROW))
def show_to(parameters: Any, items: Any, user: Any, state: Any, memory: Any, slate: Any, out: Any) -> None:
    """Show `slate` at a user's next visit. `user` and `state` begin with that user's records."""
    respond(parameters[0], items, user[0], state[0], memory, slate, len(slate), out)
