"""The OpenAPI description of the service, and the page that shows it.

msgspec generates the JSON schemas from the types that parse the requests. Only the list of operations is
written here: the frameworks that generate that too need fixed request types, and ours depend on the store.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import msgspec

from wearout.serving.http.health import Health
from wearout.serving.messages import MAX_BODY_BYTES, Ranking, Receipt

PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>wearout</title>
<link rel="icon" href="docs/favicon-32x32.png"><link rel="stylesheet" href="docs/swagger-ui.css"></head>
<body><div id="api"></div><script src="docs/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({url: "openapi.json", dom_id: "#api", validatorUrl: null})</script></body></html>
"""
PAGE_FILES = ("favicon-32x32.png", "swagger-ui.css", "swagger-ui-bundle.js")

_WITH_BODY = {
    "rank": ("post", "Rank a user's candidates. It records nothing."),
    "events": ("post", "Report what was shown and clicked. Invalid events are listed; the rest are stored."),
    "items": ("put", "Replace the attributes of these items."),
    "users": ("put", "Replace the attributes of these users."),
    "identities": ("post", "Report that an anonymous id and a user id are one person."),
}
_ERRORS = {
    "401": "The bearer token is missing or wrong.",
    "403": "The server has no token, and the request came from a web page or through a proxy.",
    "413": f"The body is over {MAX_BODY_BYTES >> 20} MiB.",
    "422": "The request cannot be used, and nothing of it was stored.",
    "503": "The store is down or refuses writes. It is safe to send the request again.",
}


class ErrorReply(msgspec.Struct):
    """The body of every reply with an error status."""

    error: str


def document(bodies: Mapping[str, Any], *, has_token: bool) -> dict[str, Any]:
    """The OpenAPI document. `bodies` has the msgspec type of each request's body, by the route's name."""
    types = {**bodies, "ranking": Ranking, "receipt": Receipt, "health": Health, "error": ErrorReply}
    references, components = msgspec.json.schema_components(
        types.values(), ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(types, references, strict=True))

    def reply(description: str, name: str) -> dict[str, Any]:
        return {"description": description, "content": {"application/json": {"schema": schemas[name]}}}

    errors = {status: reply(description, "error") for status, description in _ERRORS.items()}
    paths: dict[str, dict[str, Any]] = {}
    examples = _examples()
    for name, (method, summary) in _WITH_BODY.items():
        content = {"application/json": {"schema": schemas[name], "example": examples[name]}}
        paths.setdefault(f"/{name}", {})[method] = {
            "summary": summary,
            "requestBody": {"required": True, "content": content},
            "responses": {"200": reply("Done.", "ranking" if name == "rank" else "receipt"), **errors},
        }
    for path, place in (("/users/{user_id}", "path"), ("/users", "query")):
        user_id = {
            "name": "user_id",
            "in": place,
            "required": True,
            "schema": {"type": "string", "minLength": 1},
            "example": "example-user-to-delete",
        }
        paths.setdefault(path, {})["delete"] = {
            "summary": "Remove a person's events and attributes, under all their ids.",
            "parameters": [user_id],
            "responses": {"200": reply("Nothing of the user is left.", "receipt"), **errors},
        }

    def probe(summary: str, responses: dict[str, str]) -> dict[str, Any]:
        replies = {status: reply(description, "health") for status, description in responses.items()}
        return {"get": {"summary": summary, "security": [], "responses": replies}}

    paths["/healthz"] = probe("Liveness, the served model and the store's problems.", {"200": "Serving."})
    paths["/readyz"] = probe(
        "Readiness: whether the store takes reads and writes.", {"200": "Ready.", "503": "Not ready."}
    )
    paths["/metrics"] = {
        "get": {"summary": "Prometheus metrics.", "responses": {"200": {"description": "As text."}}}
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "wearout", "version": version("wearout")},
        "paths": paths,
        "security": [{"token": []}] if has_token else [],
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _examples() -> dict[str, Any]:
    """Request bodies that are safe to send to a real store: their ids are made up, and their time is now."""
    user = {"user_id": "example-user"}
    items = [
        {"item_id": f"example-{name}", "category": category}
        for name, category in (("story", "news"), ("match", "sport"), ("song", "music"))
    ]
    candidates = [item | {"base_score": score} for item, score in zip(items, (0.3, 0.2, 0.1), strict=True)]
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    events = [
        user | {"item_id": item["item_id"], "timestamp": now, "position": position, "clicked": clicked}
        for item, position, clicked in ((items[0], 1, 0), (items[1], 2, 1))
    ]
    return {
        "rank": user | {"candidates": candidates},
        "events": {"events": events},
        "items": {"items": items},
        "users": {"users": [user | {"gender": "f", "age": 30}]},
        "identities": {"identities": [{"anonymous_id": "example-device", **user}]},
    }
