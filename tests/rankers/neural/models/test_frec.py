from dataclasses import replace

import pytest
import torch

from tests.rankers.neural.models.transcription import Transcription
from wearout.rankers.neural.kernels.network import FusedFrec
from wearout.rankers.neural.models import frec
from wearout.rankers.neural.network import History, Items, Sizes, Step
from wearout.rankers.neural.settings import FrecSettings
from wearout.rankers.neural.training.trainer import ranking_loss

ODD = {
    "width": 11, "category_width": 3, "interests": 3, "window": 6, "history_length": 9, "cross_layers": 3,
    "channels": (7, 2, 9), "kernel_width": 3, "hidden": (8, 5),
}  # fmt: skip
LENGTHS = [9, 0, 1, 6, 7, 3, 3, 5, 2, 9, 8, 4, 6, 1, 2, 5, 3, 0, 2]
CASES = {
    "the paper's sizes": ({}, False, [100, 41, 3, 0]),
    "odd sizes": (ODD, False, LENGTHS),
    "impressions": (ODD, True, LENGTHS),
    "impressions, with a history of clicks": (ODD | {"history": "clicks"}, True, LENGTHS[:5]),
    "mean of the interests": (ODD | {"fusion": False}, False, LENGTHS[:5]),
    "plain GRU": (ODD | {"fatigue_gates": False}, False, LENGTHS[:5]),
    "dense layers": (ODD | {"cross": False}, True, LENGTHS[:5]),
    "no contrast": (ODD | {"alpha": 0}, False, LENGTHS[:5]),
    "all histories shorter than the window": (ODD, True, [2, 3, 0]),
    "all histories empty": (ODD, False, [0, 0]),
    "sizes of one": (
        ODD | {"window": 1, "interests": 1, "kernel_width": 1, "channels": (1,)},
        True,
        [2, 1, 0],
    ),
}


def network_and_step(settings, impressions, lengths, slots=None):
    torch.manual_seed(0)
    network = FusedFrec(FrecSettings(**settings, init_scale=0.5), Sizes(12, 4, impressions=impressions))

    slots = slots or max(*lengths, 1)
    mask = torch.arange(slots) >= slots - torch.tensor(lengths)[:, None]
    own, key = torch.randint(12, (len(lengths), 3)), torch.zeros(mask.shape, dtype=torch.long)
    key[mask] = torch.randint(12, (sum(lengths),))
    clicked = torch.zeros(mask.shape)
    clicked[mask] = (torch.rand(sum(lengths)) < (0.4 if impressions else 1)).float()
    packed = network.embeddings(key[mask], key[mask] % 4)
    history = History(mask, key, key % 4, clicked, torch.zeros(mask.shape), torch.zeros(0), packed)
    return network, Step(history, Items(network.embeddings(own, own % 4), own, own % 4), None)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("case", CASES)
def test_scores_and_gradients_equal_the_transcription(case, fused, monkeypatch):
    settings, impressions, lengths = CASES[case]
    network, step = network_and_step(settings | {"fused": fused}, impressions, lengths)
    history, own = step.history, step.candidates.key
    window = history.mask[:, -network.settings.window :]
    replaced = frec.augment(window, network.repeats(history, step.candidates)[:, 0], 4)
    monkeypatch.setattr(frec, "augment", lambda *_: replaced)
    monkeypatch.setattr(network, "retrieval_loss", lambda *_: 0)
    scores, auxiliary = network.training_scores(step)
    positive = (torch.arange(3) == 0).expand_as(scores)
    loss = ranking_loss(scores, positive, torch.ones_like(positive)) + auxiliary
    loss.backward()

    plain = Transcription(network)

    def embed(keys):
        return torch.cat((plain.p["embeddings.items"][keys], plain.p["embeddings.categories"][keys % 4]), 1)

    rows = zip(history.key, history.clicked.double(), history.mask, strict=True)
    histories = [(embed(keys[real]), keys[real], clicked[real]) for keys, clicked, real in rows]
    expected, expected_loss = plain.scores_and_loss(histories, [(embed(k), k) for k in own], replaced)
    expected_loss.backward()

    torch.testing.assert_close(scores.double(), expected, atol=2e-5, rtol=1e-4)
    assert loss.item() == pytest.approx(expected_loss.item(), abs=1e-5)
    for name, parameter in network.named_parameters():
        found = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        wanted = plain.p[name].grad if plain.p[name].grad is not None else torch.zeros_like(plain.p[name])
        if wanted.numel():
            assert (found - wanted).abs().max() <= 2e-4 * wanted.abs().max() + 5e-7, name


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
def test_more_padding_changes_nothing(fused):
    scores = []
    for slots in (3, 9):
        network, step = network_and_step(ODD | {"fused": fused}, True, [3, 0], slots)
        scores.append(network.eval()(step.history, step.candidates))
    torch.testing.assert_close(*scores)


def test_the_kernels_give_the_same_encoding_without_gradients_and_in_a_used_workspace():
    network, step = network_and_step(ODD, True, LENGTHS)
    expected = frec.FrecNetwork.encode(network, step.history, step.candidates)
    network.encode(step.history, step.candidates).features.sum().backward()
    network.fused_encoder.spare[:] = float("nan")
    with torch.no_grad():
        torch.testing.assert_close(network.encode(step.history, step.candidates), expected)


def test_the_kernels_refuse_histories_longer_than_their_workspace():
    network, step = network_and_step(ODD, False, [10])
    with pytest.raises(ValueError, match="do not fit"):
        network(step.history, step.candidates)


def test_the_retrieval_loss_trains_nothing_but_its_own_map():
    network, step = network_and_step(ODD, False, LENGTHS)
    encoding = network.encode(step.history, step.candidates)
    network.retrieval_loss(encoding, step, network(step.history, step.candidates)).backward()
    moved = {name for name, parameter in network.named_parameters() if parameter.grad is not None}
    assert moved == {"retrieval.weight", "retrieval.bias"}


def test_a_score_does_not_depend_on_the_other_candidates():
    network, step = network_and_step(ODD, True, LENGTHS)
    given = {name: getattr(step.candidates, name)[:, 2:] for name in ("vectors", "key", "category")}
    last = replace(step.candidates, **given)
    network.eval()
    torch.testing.assert_close(network(step.history, last), network(step.history, step.candidates)[:, 2:])


def test_augmentation_replaces_from_the_repeats_already_there_up_to_the_whole_window():
    torch.manual_seed(0)
    mask = torch.tensor([[0, 1, 1, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]]).bool()
    repeats = torch.tensor([[0, 0, 0, 0, 0], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]]).bool()
    replaced = frec.augment(mask, repeats, 4000)
    shares = [replaced[row].sum(1).bincount(minlength=6) / 4000 for row in range(3)]
    expected = torch.tensor([[0, 3, 3, 3, 3, 0], [0, 0, 0, 4, 4, 4], [12, 0, 0, 0, 0, 0]]) / 12
    torch.testing.assert_close(torch.stack(shares), expected, atol=0.03, rtol=0)
    torch.testing.assert_close(replaced[0].float().mean(0), mask[0] * 2.5 / 4, atol=0.03, rtol=0)
