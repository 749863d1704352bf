#!/usr/bin/env bash
# From a log to a live experiment, its verdict, a retrained model and a rollback. Run it in an empty folder.
set -euo pipefail
here=$(dirname "$0")
export PORT=${PORT:-8000}
get() { curl --silent --show-error --fail-with-body "localhost:$PORT/$1"; }

# 1. The log. Yours takes the place of this simulated one.
python "$here/app.py" log

# 2. The diagnosis in out/report.html, any rules that would help in out/policy.toml, and a ranker in out/model.
wearout run log.parquet --out out

# 3. Two arms: production as it is, against the new ranker with those rules.
cp "$here/serve.toml" .
wearout serve --config serve.toml --port "$PORT" &
trap 'kill $! && wait' EXIT
until first=$(get readyz 2>/dev/null); do kill -0 $!; sleep 0.5; done
echo "$first"

# 4. Four days of traffic over HTTP, and what monitoring saw of it.
python "$here/app.py" traffic
get metrics | grep -E '^wearout_(impressions|repeat_impressions|clicks|predicted_clicks)_total'

# 5. The verdict. The store has the assignments and the events.
wearout abtest state.db --out abtest

# 6. The nightly job. The server tests the model that is trained into the arm's folder, and switches to it.
wearout export state.db --out live.parquet
wearout train live.parquet --model far-plus --out out/model
while [ "$(get healthz)" = "$first" ]; do sleep 0.5; done
get healthz && echo

# 7. The previous model is kept, and the server follows a rollback.
wearout rollback out/model
until [ "$(get healthz)" = "$first" ]; do sleep 0.5; done
get healthz && echo
