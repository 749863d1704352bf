"""The yardstick: the same server, with an endpoint that only decodes a rank request and replies in kind."""

import argparse

import msgspec
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from benchmarks.serving_rig import LOOPBACK
from wearout.serving.http.server import listen, run
from wearout.serving.messages import RankedItem, Ranking

SCORE = -2.3456789012345678


async def rank(request):
    candidates = msgspec.json.decode(await request.body())["candidates"]
    items = [RankedItem(row["item_id"], SCORE, rank, []) for rank, row in enumerate(candidates, 1)]
    return Response(msgspec.json.encode(Ranking(items, False, [], [])), media_type="application/json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    run(
        Starlette(routes=[Route("/rank", rank, methods=["POST"])]), listen(LOOPBACK, parser.parse_args().port)
    )
