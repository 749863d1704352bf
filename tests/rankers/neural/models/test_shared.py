"""What holds for every baseline."""

from dataclasses import replace

import pytest

import wearout
from tests.rankers.neural.models.random_inputs import (
    BASELINES,
    history,
    history_for,
    items,
    network,
    same,
    step,
    torch,
)
from wearout.rankers.neural.models.layers import Dropout
from wearout.rankers.neural.network import Items
from wearout.rankers.registry import ranker_type
from wearout.runtime.settings import parse_settings


def test_all_thirteen_are_registered_under_their_own_names():
    assert len(BASELINES) == 13
    assert [ranker_type(name).name for name in BASELINES] == BASELINES


@pytest.mark.parametrize("name", BASELINES)
def test_padding_other_rows_and_other_candidates_change_no_score(name):
    model = network(name)
    past, candidates = history_for(model, 3, 8, 0), items(3, 4)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    own = {field: getattr(past, field)[:1, -3:] for field in ("mask", "key", "category", "clicked", "age")}
    alone = replace(past, **own, user=past.user[:1], packed=past.packed[:3])
    one = Items(*(values[:1, 2:3] for values in (candidates.vectors, candidates.key, candidates.category)))
    assert same(model(alone, one)[0, 0], model(past, candidates)[0, 2])


@pytest.mark.parametrize("lengths", [(0, 0), (1, 0), (8, 5)])
@pytest.mark.parametrize("name", BASELINES)
def test_empty_and_short_histories_give_finite_gradients(name, lengths):
    model = network(name, impressions=True).train()
    past = history_for(model, *lengths, slots=max(*lengths, 1))
    past.packed.requires_grad_()
    scores, auxiliary = model.training_scores(step(past, items(2, 3)))
    (scores.square().sum() + auxiliary).backward()
    gradients = [p.grad for p in (*model.parameters(), past.packed) if p.grad is not None]
    assert len(gradients) > 1
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name", ["gru4rec", "sasrec", "sum"])
def test_one_pass_scores_each_position_as_its_own_history_would(name, shared):
    model, past = network(name), history(8, 3, 2, 5, 1)
    if name == "sasrec":
        model.positions.data.zero_()  # They count from a window's end, so they differ between the two.
    source, candidates, negatives = past.mask.flatten().nonzero()[:, 0], items(19, 2), items(3)
    found = model.training_scores(
        step(past, candidates, source=source, shared=negatives if shared else None)
    )[0]
    assert found.shape == (19, 2 + 3 * shared)
    for row, (owner, slot) in enumerate(divmod(place, 8) for place in source.tolist()):
        vectors = past.vectors[owner, : slot + 1][past.mask[owner, : slot + 1]]
        own = replace(items(1, 5), vectors=torch.cat((candidates.vectors[row], negatives.vectors))[None])
        assert same(
            model(replace(history(len(vectors)), packed=vectors), own)[0, : found.shape[1]], found[row]
        )


def test_dropout_drops_its_share_keeps_the_mean_and_follows_the_seed():
    dropout, ones = Dropout(0.3), torch.ones(333, 301)
    torch.manual_seed(1)
    first, second = dropout(ones), dropout(ones)
    torch.manual_seed(1)
    assert torch.equal(dropout(ones), first)
    assert not torch.equal(first, second)
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert torch.equal(dropout.eval()(ones), ones)


def test_heads_that_do_not_divide_the_width_are_refused():
    with pytest.raises(wearout.InputError, match="must divide width"):
        parse_settings(ranker_type("sasrec").settings_type, {"heads": 3}, "sasrec")
