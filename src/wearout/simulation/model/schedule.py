"""When a simulated user opens the app, and when the app sends them a push."""

from typing import Any

import numpy as np

from wearout.runtime.compiled import subroutine
from wearout.simulation.model.draws import ABSENCE, ARRIVAL, PAUSE, PUSH_VISIT, derive, uniform
from wearout.simulation.model.records import DAY, HOME, MINUTE, NONE, PUSH

RHYTHM = 0.12 * DAY
"""The most by which the daily rhythm moves the start of a session."""


@subroutine
def schedule_session(parameters: Any, user: Any, state: Any) -> None:
    """Sessions are Poisson arrivals with a daily rhythm. One that falls inside the last is skipped."""
    state.depth = 0
    while True:
        state.session += 1
        gap = -np.log(uniform(derive(user.key, ARRIVAL, state.session)))
        state.arrival += gap * parameters.end / user.sessions
        start = state.arrival + RHYTHM * np.sin(2 * np.pi * state.arrival / DAY)
        if start >= parameters.end:
            state.home_time = NONE
            return
        if start > state.time + MINUTE:
            state.home_time = int(start) // 1000 * 1000
            return


@subroutine
def schedule_push(parameters: Any, user: Any, state: Any) -> None:
    """Pushes are Poisson arrivals at the user's own rate, whatever they click, until they unsubscribe."""
    if parameters.pushes_per_day == 0 or state.unsubscribed:
        state.push_time = NONE
        return
    state.pushes += 1
    gap = -np.log(uniform(derive(derive(user.key, PUSH_VISIT, state.pushes), PAUSE, 1)))
    due = state.push_time + gap * DAY / (parameters.pushes_per_day * user.push_share)
    state.push_time = int(due) // 1000 * 1000 if due < parameters.end else NONE


@subroutine
def move_to_next_visit(parameters: Any, user: Any, state: Any) -> None:
    """Set `state.time` and `state.surface` to the next home slate or push, whichever is first.

    An annoyed user skips some sessions. Visits are at least a minute apart.
    """
    while True:
        is_push = state.push_time != NONE and (state.home_time == NONE or state.push_time < state.home_time)
        if is_push or state.home_time == NONE or state.depth > 0:
            break
        if uniform(derive(user.key, ABSENCE, state.session)) < np.exp(
            -parameters.annoyance * state.annoyance
        ):
            break
        schedule_session(parameters, user, state)
    due = state.push_time if is_push else state.home_time
    time = max(due, state.time + MINUTE)
    state.surface = PUSH if is_push else HOME
    state.time = NONE if due == NONE or time >= parameters.end else time


@subroutine
def schedule_first_visit(parameters: Any, user: Any, state: Any) -> None:
    """Schedule the user's first visit after `state.time`."""
    state.push_time = state.time
    schedule_push(parameters, user, state)
    schedule_session(parameters, user, state)
    move_to_next_visit(parameters, user, state)
