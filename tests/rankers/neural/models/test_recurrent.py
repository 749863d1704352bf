"""The recurrent layers skip padding in training, and must agree with plain loops over padded histories."""

import pytest

from tests.rankers.neural.models.random_inputs import SLOTS, WIDTH, history, same, torch
from wearout.rankers.neural.models.recurrent import Gru, gru_cell, scan, time_lstm_cell, with_bias

LENGTHS = [(3, 0, SLOTS, 1, 3, 6), (0, 0), (2,)]


@pytest.mark.parametrize("every", [True, False])
@pytest.mark.parametrize("lengths", LENGTHS)
def test_the_gru_has_the_values_and_gradients_of_pytorchs(lengths, every):
    torch.manual_seed(0)
    layer, past = Gru(WIDTH, 5), history(*lengths)
    x = past.vectors.requires_grad_()
    found = layer(x, past.mask, every)
    expected = layer.gru(with_bias(x, past.mask))[0][:, 0 if every else -1 :]
    weights = torch.randn(expected.shape)
    ours, theirs = (
        torch.autograd.grad((states * weights).sum(), [x, *layer.parameters()])
        for states in (found, expected)
    )
    torch.testing.assert_close([found, *ours], [expected, *theirs])


def test_an_initial_state_waits_for_the_first_event():
    torch.manual_seed(0)
    layer, past, initial = Gru(WIDTH, 5), history(3, 0, SLOTS), torch.randn(3, 1, 5)
    found = layer.run(gru_cell, initial, past.vectors, past.mask[..., None].float(), past.mask)[:, 0]
    inputs = with_bias(past.vectors, past.mask)
    assert same(found[0], layer.gru(inputs[0, -3:], initial[0])[1])
    assert same(found[1], initial[1])
    assert same(found[2], layer.gru(inputs[2], initial[2])[1])


def test_the_time_aware_lstm_is_pytorchs_with_open_time_gates_and_forgets_with_a_closed_one():
    torch.manual_seed(0)
    past, lstm = history(3, SLOTS), torch.nn.LSTM(WIDTH, 5, bias=False, batch_first=True)
    # PyTorch orders the gates input, forget, proposal, output.
    w, u = (weight.unflatten(0, (4, 5))[[2, 0, 1, 3]].flatten(0, 1) for weight in lstm.parameters())
    gates = torch.ones(2, SLOTS, 10)

    def states():
        return scan(time_lstm_cell, torch.zeros(2, 10), past.vectors, w, u, gates, past.mask, every=True)

    assert same(states()[:, :, :5], lstm(past.vectors)[0])
    gates[:, -1] = 0
    assert not states()[:, -1].any()
