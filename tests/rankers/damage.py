"""Random damage to a saved model, with its checksums made to match, so that it reaches the loaders."""

import hashlib
import json

from tests.io.damage import damaged

ODD_VALUES = [None, True, -1, 0, 2**70, 1e300, float("nan"), "", "x", "../x", [], [[]], {}]


def with_an_odd_value(value, draw):
    """A JSON value with one part, at any depth, dropped or replaced."""
    if not isinstance(value, dict | list) or not value or draw.random() < 0.05:
        return draw.choice(ODD_VALUES)
    changed = value.copy()
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if draw.random() < 0.1:
        del changed[key]
    else:
        changed[key] = with_an_odd_value(value[key], draw)
    return changed


def damage_model(source, folder, name, draw):
    """Write into `folder` the model in `source`, with damage to its file `name`."""
    manifest = json.loads((source / "manifest.json").read_text())
    checksums = manifest.pop("checksums")
    for file in checksums.keys() - {"manifest.json"}:
        content = (source / file).read_bytes()
        if file == name:  # Half the time near the start, where the sizes and names are.
            head = draw.choice([600, len(content)])
            content = damaged(content[:head], draw) + content[head:]
        (folder / file).write_bytes(content)
        checksums[file] = hashlib.sha256(content).hexdigest()
    if name == "manifest.json":
        part = draw.choice(["state", "state", "state", "settings", "inputs"])
        manifest[part] = with_an_odd_value(manifest[part], draw)
    checksums["manifest.json"] = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest | {"checksums": checksums}))
