"""Networks with random weights, and inputs for them."""

from dataclasses import replace
from pkgutil import resolve_name

import pytest

torch = pytest.importorskip("torch")

from wearout.rankers.neural.network import History, Items, Sizes, Step  # noqa: E402
from wearout.rankers.registry import RANKERS, ranker_type  # noqa: E402

BASELINES = [name for name, place in RANKERS.items() if ".baselines:" in place]
WIDTH, SLOTS = 12, 8


def network(name, impressions=False, **settings):
    torch.manual_seed(0)
    kind = ranker_type(name)
    settings = kind.settings_type(**{"width": WIDTH, "history_length": SLOTS} | settings)
    return resolve_name(kind.network)(settings, Sizes(30, 1, 5, impressions)).eval()


def history(*lengths, slots=SLOTS):
    """Clicks a minute apart."""
    mask = torch.arange(slots) >= slots - torch.tensor(lengths)[:, None]
    key = torch.arange(mask.numel()).view(mask.shape) + 100
    age = torch.arange(slots, 0, -1, dtype=torch.float64) * 60 * mask
    vectors = torch.randn(int(mask.sum()), WIDTH) / 3
    return History(
        mask, key, torch.zeros_like(key), mask.float(), age, torch.randn(len(mask), WIDTH), vectors
    )


def history_for(model, *lengths, slots=SLOTS):
    """The same, with as many user vectors as `model` has."""
    return replace(history(*lengths, slots=slots), user=torch.randn(len(lengths), model.user_vectors * WIDTH))


def with_vectors(past, vectors):
    return replace(past, packed=vectors[past.mask])


def changed_at(past, slot):
    vectors = past.vectors.clone()
    vectors[:, slot] = torch.randn(len(vectors), WIDTH)
    return with_vectors(past, vectors)


def items(*shape):
    key = torch.arange(torch.Size(shape).numel()).view(shape)
    return Items(torch.randn(*shape, WIDTH) / 3, key, torch.zeros_like(key))


def step(past, candidates, **more):
    return Step(past, candidates, lambda shape: items(*shape), **more)


def same(first, second):
    return torch.allclose(first, second, atol=2e-5)
