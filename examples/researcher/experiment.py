"""Compare the network with others, then save it and rank live. First: pip install examples/researcher"""

import wearout

log = wearout.read_log(wearout.simulate(rows=100_000).frame)
settings = {"epochs": 3, "learning_rate": 0.01, "history_length": 50}

compared = wearout.compare(log, ["ctr", "din", "fading"], settings | {"fading.half_life_hours": 36})
compared.save("compared")
print(compared.results.conclusion)

wearout.train(log, "fading", settings, half_life_hours=36).save("model")

live = wearout.Reranker("model")  # what `wearout serve model` wraps
live.record([{"user_id": "ada", "item_id": "seen", "category": "news", "timestamp": 1000, "clicked": 0}])
candidates = [{"item_id": item, "category": "news"} for item in ("seen", "new")]
for item in live.rank("ada", candidates, timestamp=1060):
    print(item.rank, item.item_id, f"{item.score:.3f}")
