"""Exporting a network to ONNX graphs, which score without PyTorch."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wearout.errors import InputError
from wearout.rankers.neural.inference.scorer import QUERIES, SCORES, OnnxGraph
from wearout.rankers.neural.network import History, Items, Network

_HISTORY = ("vectors", "mask", "key", "category", "clicked", "age", "content")
_CANDIDATES = tuple(f"candidate_{name}" for name in ("vectors", "key", "category", "content", "context"))
_INPUTS = (*_HISTORY, "user", *_CANDIDATES)

Outputs = Callable[[History, Items], dict[str, Tensor]]


def export(network: Network) -> dict[str, bytes]:
    """A network's graphs, by name. Each is checked against PyTorch on shapes that it was not traced with."""
    network.cpu().eval()

    def scores(history: History, candidates: Items) -> dict[str, Tensor]:
        outputs = network.exported(history, candidates)
        return outputs | {"score": outputs["score"] + network.offset}

    def queries(history: History, _: Items) -> dict[str, Any]:
        return {"queries": network.queries(history)}

    with torch.no_grad():
        graphs = {SCORES: _export(network, scores)}
        if network.queries(unpack(_inputs(network, 2, 2, network.settings.history_length))[0]) is not None:
            graphs[QUERIES] = _export(network, queries)
    return graphs


def check_exportable(network: Network) -> None:
    """Raise `InputError` if a plug-in's network cannot be exported, before any time is spent training it."""
    name = type(network).__name__
    # This call is outside the `try`, so that an ordinary bug in the network shows its own traceback.
    scores = network.eval()(*unpack(_inputs(network, 3, 7, network.settings.history_length)))
    if scores.shape != (3, 7):
        raise InputError(f"{name} must give scores [B, C], here [3, 7], and gave {list(scores.shape)}.")
    try:
        export(network)
    except Exception as error:  # Neither the exporter's errors nor ONNX Runtime's have a narrower base.
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{name} cannot be saved as ONNX: {reason}\nIt is traced, so take sizes from x.shape[0] and not "
            "len(x), branch on no data, and use history.vectors and not history.packed."
        ) from error


def unpack(inputs: dict[str, Tensor]) -> tuple[History, Items]:
    """Turn a graph's named inputs into the arguments of a network."""
    # Side inputs that a network does not read have a width of 0 here.
    given: dict[str, Any] = {name: tensor if tensor.numel() else None for name, tensor in inputs.items()}
    history = History(
        packed=torch.empty(0), user=inputs["user"], **{name: given[name] for name in _HISTORY[1:]}
    )
    history.vectors = inputs["vectors"]
    return history, Items(*(given[name] for name in _CANDIDATES))


class _Traced(nn.Module):
    """The module that is traced. It holds the network's weights, and takes the graph's inputs in order."""

    def __init__(self, network: Network, outputs: Outputs):
        super().__init__()
        # The embedding tables are left out, because the exporter would copy them.
        self.weights = nn.ParameterList(
            p for n, p in network.named_parameters() if not n.startswith("embeddings.")
        )
        self.parts = nn.ModuleList(part for part in network.children() if part is not network.embeddings)
        self.outputs = outputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(*unpack(dict(zip(_INPUTS, inputs, strict=True)))).values())


def _export(network: Network, outputs: Outputs) -> bytes:
    length = network.settings.history_length
    example = _inputs(network, 3, 7, length)
    names = list(outputs(*unpack(example)))
    axes = {name: {0: "histories"} for name in (*_INPUTS, *names)}
    for name in (*_CANDIDATES, *(name for name in names if name != "queries")):
        axes[name][1] = "candidates"
    for name in _HISTORY if network.any_length else ():
        axes[name][1] = "slots"
    file: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The comparison below catches what the tracer warns of.
        torch.onnx.export(
            _Traced(network, outputs).eval(),
            tuple(example.values()),
            file,
            input_names=list(_INPUTS),
            output_names=names,
            dynamic_axes=axes,
            opset_version=18,
            dynamo=False,  # The newer exporter takes many seconds for each graph.
        )
    graph = OnnxGraph(file.getvalue())
    for shape in ((1, 1, 1), (4, 2, max(length // 2, 1)), (2, 3, length)):
        inputs = _inputs(network, *shape[:2], shape[2] if network.any_length else length)
        found = graph.run({name: tensor.numpy() for name, tensor in inputs.items()})
        for name, expected in outputs(*unpack(inputs)).items():
            message = f"{type(network).__name__}'s exported '{name}' differs from PyTorch's"
            np.testing.assert_allclose(found[name], expected.numpy(), 1e-2, 1e-3, False, message)
    return file.getvalue()


def _inputs(network: Network, histories: int, candidates: int, slots: int) -> dict[str, Tensor]:
    """Random inputs for a graph. The first history is full and, if there are several, the last is empty."""
    random = torch.Generator().manual_seed(0)
    tables = network.embeddings
    mask = torch.arange(slots) >= torch.linspace(0, slots, histories)[:, None]

    def items(count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        key = torch.randint(min(len(tables.items), 20), (histories, count), generator=random)
        category = key % len(tables.categories)
        content = torch.randn(histories, count, network.sizes.content, generator=random)
        return tables(key, category), key, category, nn.functional.normalize(content, dim=2)

    vectors, key, category, content = items(slots)
    clicked = (
        torch.rand(histories, slots, generator=random) < (0.5 if network.sizes.impressions else 2)
    ) & mask
    age = torch.arange(slots, 0, -1, dtype=torch.float64) * 600 * mask
    user = tables.of_users(torch.arange(histories) % len(tables.users))
    history = (vectors * mask[..., None], mask, key, category, clicked.float(), age, content)
    context = torch.rand(histories, candidates, network.sizes.context, generator=random)
    return dict(zip(_INPUTS, (*history, user, *items(candidates), context), strict=True))
