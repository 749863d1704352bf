"""Stands in for your app: a simulated one, with a home page, a related carousel and pushes.

python app.py log       writes log.parquet, four weeks of impressions under the app's own ranker
python app.py traffic   plays the next days against the server: it asks /rank, shows that, and reports /events
"""

import http.client
import json
import os
import sys

from wearout.simulation.sequel import sequel_to
from wearout.simulation.settings import FeedSettings
from wearout.simulation.world import World

ROWS = int(os.environ.get("ROWS", "200000"))
DAYS_OF_TRAFFIC = 4
LOG_COLUMNS = ["user_id", "item_id", "timestamp", "surface", "position", "category", "base_score", "clicked"]


def simulated_app(rows=ROWS, further_days=DAYS_OF_TRAFFIC, **settings):
    """The app's log so far, and the same users, ready to come back on the following days."""
    return sequel_to(FeedSettings(scenario="app", rows=rows, anonymous_share=0, **settings), further_days)


def impressions(frame):
    """What an app logs of the simulator's rows."""
    return frame.filter("viewed").select(LOG_COLUMNS)


def play(world, post):
    """Serve every visit of a simulated world. `post(path, body)` calls the server, and returns its reply."""
    events, users_with_events = [], set()
    while visit := world.next_visit():
        # Events are sent in batches, but always before their user's next rank, which must see them.
        if visit.user_id in users_with_events:
            post("/events", {"events": events})
            events, users_with_events = [], set()

        request = {"user_id": visit.user_id, "timestamp": visit.timestamp, "surface": visit.surface}
        columns = visit.item_id.tolist(), visit.category.tolist(), visit.base_score.tolist()
        candidates = {
            item: {"item_id": item, "category": category, "base_score": score}
            for item, category, score in zip(*columns, strict=True)
        }
        reply = post("/rank", request | {"candidates": list(candidates.values()), "k": visit.slots})

        slate = [item["item_id"] for item in reply["items"]]  # If it is empty, nothing is sent.
        reaction = world.show(slate)
        for slot, item in enumerate(slate):
            if reaction.viewed[slot]:
                shown = {"position": slot + 1, "clicked": bool(reaction.clicked[slot])}
                events.append(request | candidates[item] | shown)
                users_with_events.add(visit.user_id)
    post("/events", {"events": events})


def http_client(port):
    """A `post` function for the server on this machine."""
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def post(path, body):
        connection.request("POST", path, json.dumps(body).encode())
        response = connection.getresponse()
        reply = json.load(response)
        if response.status != 200:
            raise RuntimeError(reply["error"])
        return reply

    return post


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["log"]:
            impressions(simulated_app().earlier).write_parquet("log.parquet")
        case ["traffic"]:
            play(World(simulated_app()), http_client(int(os.environ.get("PORT", "8000"))))
        case _:
            sys.exit(__doc__)
