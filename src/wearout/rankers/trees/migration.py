"""Opening tree models that were saved in format 1, whose manifests name some fields differently."""

from typing import Any

_RENAMED = {"given": "extra_features", "beyond": "far_plus_features"}


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """A manifest's `state` with today's field names. A newer one is returned unchanged."""
    upgraded = {_RENAMED.get(name, name): value for name, value in state.items()}
    if "beyond" in state:
        features = dict(state["beyond"])
        features["tally_weights"] = features.pop("attention")
        upgraded["far_plus_features"] = features
    return upgraded
