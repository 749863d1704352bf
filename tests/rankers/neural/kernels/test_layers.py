"""The compiled layers against their definitions in PyTorch, which float64 inputs take."""

import copy

import pytest

torch = pytest.importorskip("torch")

from wearout.rankers.neural.kernels.lstm import TimeLstmKernel  # noqa: E402
from wearout.rankers.neural.models.attention import ActivationUnit  # noqa: E402
from wearout.rankers.neural.models.recurrent import Gru, time_lstm, with_bias  # noqa: E402

# Histories, slots, width: one lane; a tile and a part, in odd sizes; several tiles.
SHAPES = [(1, 1, 2), (19, 11, 7), (50, 6, 12)]


@pytest.fixture(params=[1, 2], autouse=True)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def masks(histories, slots):
    """From full to empty, shuffled."""
    padding = torch.linspace(0, slots, histories).round()
    return (torch.arange(slots) >= padding[:, None])[torch.randperm(histories)]


def outcome(call, layer, inputs, kind):
    layer = copy.deepcopy(layer).to(kind)
    inputs = [x.detach().to(kind).requires_grad_() for x in inputs]
    found = call(layer, *inputs)
    weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad((found * weights).sum(), [*inputs, *layer.parameters()])
    return [part.double() for part in (found, *gradients, *layer.buffers())]


def assert_same_values_and_gradients(call, layer, *inputs):
    compiled, defined = (outcome(call, layer, inputs, kind) for kind in (torch.float32, torch.float64))
    for ours, expected in zip(compiled, defined, strict=True):
        torch.testing.assert_close(ours, expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("every", [True, False])
@pytest.mark.parametrize(("histories", "slots", "width"), SHAPES)
def test_the_compiled_gru_is_pytorchs(histories, slots, width, every):
    mask = masks(histories, slots)
    x = torch.randn(histories, slots, width)
    assert_same_values_and_gradients(lambda gru, x: gru(x, mask, every), Gru(width, width + 1), x)


@pytest.mark.parametrize(("candidates", "channels", "every"), [(3, 1, False), (1, 4, True), (2, 2, True)])
@pytest.mark.parametrize(("histories", "slots", "width"), SHAPES)
def test_the_steered_gru_is_its_definition(histories, slots, width, candidates, channels, every):
    mask = masks(histories, slots)
    assert_same_values_and_gradients(
        lambda gru, x, read, write: gru.multi_channel(x, mask, read, write, every),
        Gru(width, width + 1),
        torch.randn(histories, slots, width),
        torch.rand(histories, slots, channels),
        torch.rand(histories, candidates, slots, channels),
    )


@pytest.mark.parametrize(("histories", "slots", "width"), SHAPES)
def test_the_time_aware_lstm_is_its_definition(histories, slots, width):
    mask = masks(histories, slots)

    def call(_, x, w, u):
        x = with_bias(x, mask)
        return TimeLstmKernel.apply(x, w, u, mask) if x.dtype == torch.float32 else time_lstm(x @ w.T, u)

    weights = torch.randn(6 * width, 6) / 2, torch.randn(4 * width, width) / 3
    assert_same_values_and_gradients(call, torch.nn.Identity(), torch.randn(histories, slots, 5), *weights)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("histories", "slots", "width"), SHAPES)
def test_the_activation_unit_is_its_definition(histories, slots, width, training):
    mask, unit = masks(histories, slots), ActivationUnit(width, 9).train(training)
    unit.dice.slope.data.normal_()
    unit.dice.norm.num_batches_tracked = None
    x, queries = torch.randn(histories, slots, width), torch.randn(histories, 3, width)
    assert_same_values_and_gradients(lambda unit, x, queries: unit(x, queries, mask), unit, x, queries)
