#!/usr/bin/env bash
# From events.csv to a report, a served model, live events, an export, a retrained model and a rollback.
set -euo pipefail
port=${PORT:-8000}
call() { curl --silent --show-error --fail-with-body "localhost:$port/$1" "${@:2}" && echo; }

# What our columns and events are called in this log.
names=(
    --column user_id=member --column item_id=story --column timestamp=at --column event=kind
    --column position=row --column category=section --shown-event seen --click-event tap
)

wearout run events.csv "${names[@]}" --out out

wearout serve out/model --history events.csv "${names[@]}" --store state.db --port "$port" &
trap 'kill $! && wait' EXIT
until call readyz 2>/dev/null; do kill -0 $!; sleep 0.5; done

# Rank, then report what was shown and what was clicked.
call rank -d '{"user_id": "ada", "candidates": [
    {"item_id": "launch", "category": "science"}, {"item_id": "derby", "category": "sport"}]}'
now=$(date +%s)
call events -d '{"events": [
    {"user_id": "ada", "item_id": "launch", "timestamp": '"$now"', "event": "seen", "position": 1},
    {"user_id": "ada", "item_id": "derby", "timestamp": '"$now"', "event": "seen", "position": 2},
    {"user_id": "ada", "item_id": "derby", "timestamp": '"$now"', "event": "tap"}]}'

# The export holds the history and the live events, under wearout's own names.
wearout export state.db --out live.parquet

# The running server switches to a model that is trained into its folder, unless it is clearly worse.
before=$(call healthz)
wearout train live.parquet --model far-plus --out out/model
while [ "$(call healthz)" = "$before" ]; do sleep 0.5; done
call healthz

# The previous model is kept, and the server follows a rollback.
wearout rollback out/model
until [ "$(call healthz)" = "$before" ]; do sleep 0.5; done
call healthz
