"""The API's description, from the same types that parse its requests, and the page that shows it."""

from importlib.metadata import version
from typing import Any, Literal

import msgspec

from wearout.serving.ingest import RequestParser
from wearout.serving.messages import EXAMPLES, MAX_BODY_BYTES, Ranking, Receipt

PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>wearout</title>
<link rel="icon" href="docs/favicon-32x32.png"><link rel="stylesheet" href="docs/swagger-ui.css"></head>
<body><div id="api"></div><script src="docs/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({url: "openapi.json", dom_id: "#api", validatorUrl: null})</script></body></html>
"""
PAGE_FILES = ("favicon-32x32.png", "swagger-ui.css", "swagger-ui-bundle.js")

_BODIES = {
    "rank": ("post", "Rank a user's candidates. It records nothing."),
    "events": ("post", "Report what was shown and clicked. A batch is taken whole or not at all."),
    "items": ("put", "Replace the attributes of these items."),
    "users": ("put", "Replace the attributes of these users."),
}
_FAULTS = {
    "401": "The bearer token is missing or wrong.",
    "403": "There is no token, and the request came from a web page.",
    "413": f"The body is over {MAX_BODY_BYTES >> 20} MiB.",
    "422": "The request cannot be used, and nothing of it was stored.",
    "503": "The store is down. It is safe to send the request again.",
}


class Health(msgspec.Struct):
    status: Literal["ok", "degraded"]
    """Degraded while the store is down. Ranking goes on, so the reply is still 200."""
    model: str
    model_id: str | None
    """The first 12 hexadecimal digits of the SHA-256 of the served model's manifest.json."""
    new_model_refused: bool
    """The folder holds a model that could not be used. The server's log says why."""


class Fault(msgspec.Struct):
    error: str


def document(schema: RequestParser, *, has_token: bool) -> dict[str, Any]:
    types = {**schema.bodies, "ranking": Ranking, "receipt": Receipt, "health": Health, "fault": Fault}
    references, components = msgspec.json.schema_components(
        types.values(), ref_template="#/components/schemas/{name}"
    )
    content = {name: {"schema": reference} for name, reference in zip(types, references, strict=True)}

    def reply(description: str, name: str) -> dict[str, Any]:
        return {"description": description, "content": {"application/json": content[name]}}

    faults = {status: reply(description, "fault") for status, description in _FAULTS.items()}
    paths: dict[str, Any] = {
        f"/{name}": {
            method: {
                "summary": summary,
                "requestBody": {
                    "required": True,
                    "content": {"application/json": content[name] | {"example": EXAMPLES[name]}},
                },
                "responses": {"200": reply("Done.", "ranking" if name == "rank" else "receipt"), **faults},
            }
        }
        for name, (method, summary) in _BODIES.items()
    }
    paths["/users/{user_id}"] = {}
    for path, place in (("/users/{user_id}", "path"), ("/users", "query")):
        text = {"type": "string", "minLength": 1}
        paths[path]["delete"] = {
            "summary": "Remove a user's events and attributes.",
            "parameters": [{"name": "user_id", "in": place, "required": True, "schema": text}],
            "responses": {"200": reply("Nothing of the user is left.", "receipt"), **faults},
        }
    paths["/healthz"] = {
        "get": {"summary": "Health.", "security": [], "responses": {"200": reply("Serving.", "health")}}
    }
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
