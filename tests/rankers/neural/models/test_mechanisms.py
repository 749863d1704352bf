"""What sets each baseline apart."""

import math
from dataclasses import replace

import pytest

from tests.rankers.neural.models.random_inputs import (
    SLOTS,
    WIDTH,
    changed_at,
    history,
    history_for,
    items,
    network,
    same,
    step,
    torch,
    with_vectors,
)
from wearout.rankers.neural.models.dfn import recent_counts
from wearout.rankers.neural.models.layers import Dice, masked_mean, squash
from wearout.rankers.neural.models.sasrec import pack


def reversed_order(past):
    return with_vectors(past, past.vectors.flip(1))


def test_din_weighs_events_by_the_candidate_and_keeps_the_strength_of_an_interest():
    model, once, candidates = network("din"), history(4), items(1, 2)
    interest = model.interest(once, candidates)
    twice = replace(history(8), packed=once.packed.repeat(2, 1))
    assert not same(interest[0, 0], interest[0, 1])
    assert same(model.interest(twice, candidates), 2 * interest)


def test_dice_bends_at_the_mean_of_its_input():
    x = torch.tensor([[9.0], [10.0], [11.0]])
    gate = torch.tensor([[-1.0], [0.0], [1.0]]).mul(1.5**0.5).sigmoid()
    assert torch.allclose(Dice(1)(x), gate * x, atol=1e-4)


def test_dfn_counts_all_events_and_those_of_the_category_in_three_spans():
    past = replace(
        history(5, slots=6),
        age=torch.tensor([[0, 30, 20, 2, 0.9, 0.1]], dtype=torch.float64) * 3600,
        category=torch.tensor([[7, 7, 7, 7, 0, 7]]),
    )
    candidates = replace(items(1, 3), category=torch.tensor([[7, 0, 0]]), key=torch.tensor([[1, 2, 104]]))
    counts = [[2, 3, 4, 1, 2, 3], [2, 3, 4, 0, 0, 0], [2, 3, 4, 1, 1, 1]]
    assert recent_counts(past, candidates)[0].tolist() == counts
    for name, reads_time in (("dfn", True), ("din", False)):
        model = network(name)
        assert same(model(past, candidates), model(replace(past, age=past.age * 9), candidates)) != reads_time


def test_diens_state_passes_over_an_event_without_attention():
    model, past = network("dien"), history(SLOTS)
    attention = torch.ones(1, 2, SLOTS)
    attention[0, 0, -1] = 0
    evolved, plain = model.evolve(past.vectors, attention, past.mask), model.evolver(past.vectors, past.mask)
    assert same(evolved[0, 0], plain[0, -2])
    assert same(evolved[0, 1], plain[0, -1])


def test_diens_auxiliary_mlp_pairs_each_interest_with_the_next_click_and_with_a_sampled_item():
    model, past, pairs = network("dien"), history(SLOTS, 4), []
    past.clicked[0, 5] = 0
    model.next_click.register_forward_hook(lambda _, given, logits: pairs.append((given[0], logits)))
    interests, sampled = model.interests(past), items(9)
    loss = model.next_click_loss(interests, replace(step(past, items(2, 2)), draw=lambda _: sampled))
    (positives, high), (negatives, low) = pairs
    rows, slots = torch.tensor([0] * 6 + [1] * 3), torch.tensor([1, 2, 3, 4, 6, 7, 5, 6, 7])
    before = interests[rows, slots - 1]
    assert same(positives, torch.cat((before, past.vectors[rows, slots] * WIDTH**0.5), 1))
    assert same(negatives, torch.cat((before, sampled.vectors * WIDTH**0.5), 1))
    assert same(loss, -(high.sigmoid().log() + (1 - low.sigmoid()).log()).mean())
    assert model.next_click_loss(interests, step(replace(past, clicked=0 * past.clicked), items(2, 2))) == 0


def test_diens_predictor_sees_the_sum_of_the_history():
    model, past, candidates, seen = network("dien"), history(5), items(1, 2), []
    model.predictor.layers.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model(past, candidates)
    *_, total, product = seen[0].split(WIDTH, 1)
    assert same(total, past.packed.sum(0))
    assert same(product, past.packed.sum(0) * candidates.vectors[0])


@pytest.mark.parametrize("name", ["dien", "sli-rec"])
def test_attention_is_a_softmax_of_an_mlp_of_80_and_40(name):
    unit, past, queries = network(name).attention, history(5), items(1, 3).vectors
    x, q = past.packed[None].expand(3, -1, -1), queries[0, :, None].expand(-1, 5, -1)
    first = torch.cat((unit.event.weight, unit.query.weight, unit.product.weight), 1)
    second, last = unit.rest[1], unit.rest[3]
    hidden = (torch.cat((x, q, x * q), 2) @ first.T + unit.query.bias).relu()
    expected = last(second(hidden).relu())[..., 0].softmax(1)
    assert second.weight.shape == (40, 80)
    assert same(unit(past.vectors, queries, past.mask)[0], torch.cat((torch.zeros(3, 3), expected), 1))


@pytest.mark.parametrize("name", ["dien", "clsr", "mgnm"])
def test_an_auxiliary_loss_reaches_the_trainer(name):
    model = network(name)
    assert model.training_scores(step(history_for(model, SLOTS, 4), items(2, 2)))[1] > 0


@pytest.mark.parametrize("name", ["gru4rec", "sasrec"])
def test_a_state_knows_every_earlier_event_and_no_later_one(name):
    model, past = network(name), history(SLOTS)
    before, after = model.states(past), model.states(changed_at(past, 3))
    assert [same(before[0, slot], after[0, slot]) for slot in range(SLOTS)] == [True] * 3 + [False] * 5
    assert same(model.queries(past), before[:, -1:])


def test_sasrec_knows_order_through_its_positions():
    model, past = network("sasrec", layers=1, init_scale=0.5), history(SLOTS)
    swapped = with_vectors(past, past.vectors[:, [1, 0, *range(2, SLOTS)]])
    assert not same(model.queries(past), model.queries(swapped))
    model.positions.data.zero_()
    assert same(model.queries(past), model.queries(swapped))


def test_short_sequences_share_rows():
    mask = history(8, 1, 3, 0, 5, 2, 2).mask.numpy()
    taken, places = pack(mask)
    assert len(taken) == 3 * SLOTS
    assert taken[places[mask.ravel()]].tolist() == mask.ravel().nonzero()[0].tolist()


@pytest.mark.parametrize(("bias", "sees_the_oldest"), [(40, False), (-40, True)])
def test_adamcts_mixture_chooses_between_a_local_and_a_global_view(bias, sees_the_oldest):
    model, past = network("adamct", layers=1), history(SLOTS)
    layer = model.layers[0]
    layer.mixture.bias.data.fill_(bias)
    for excitation in (layer.local_excitation, layer.global_excitation):
        excitation.excite[0].weight.data.zero_()
    assert same(model.queries(past), model.queries(changed_at(past, 0))) != sees_the_oldest
    assert not same(model.queries(past), model.queries(changed_at(past, -2)))


def test_adamct_mixes_each_sequence_its_own_way_and_can_excite_many_slots():
    layer, past = network("adamct").layers[0], history(SLOTS, SLOTS)
    assert not same(*layer.local_share(past.vectors, past.mask))
    assert (layer.local_excitation(past.vectors, past.mask).sum(1) > 2).all()


def test_adamcts_attention_is_causal():
    layer, past = network("adamct").layers[0], history(SLOTS)
    before, after = (layer.global_branch(each.vectors, past.mask) for each in (past, changed_at(past, 3)))
    assert [same(before[0, slot], after[0, slot]) for slot in range(SLOTS)] == [True] * 3 + [False] * 5


def test_adamcts_layer_reads_its_input_through_a_linear_map_and_a_norm():
    layer, past = network("adamct").layers[0], history(SLOTS)
    layer.encode[0].bias.data.zero_()
    small, large = (layer(past.vectors * scale, past.mask, False) for scale in (100, 1000))
    assert torch.allclose(small, large, atol=1e-4)
    layer.encode[0].weight.data.zero_()
    assert same(layer(past.vectors, past.mask, False), layer(changed_at(past, 3).vectors, past.mask, False))


def test_adamcts_local_branch_is_convolution_then_norm_then_relu():
    layer, x = network("adamct").layers[0], history(SLOTS).vectors
    filters = layer.convolution
    convolved = torch.conv1d(x.mT, filters.weight[:, :, 0], filters.bias, padding=1).mT
    assert same(layer.local_branch(x), torch.layer_norm(convolved, [WIDTH]).relu())


def test_caser_sees_its_span_and_the_user_and_nothing_older():
    model, past = network("caser", span=3), history(SLOTS)
    query = model.queries(past)
    assert same(query, model.queries(changed_at(past, -4)))
    assert not same(query, model.queries(changed_at(past, -3)))
    assert not same(query, model.queries(replace(past, user=-past.user)))


def test_casers_horizontal_filters_find_a_run_wherever_it_lies():
    model, past = network("caser", span=6), history(SLOTS)
    for layer in (model.vertical, *model.horizontal[2:]):
        layer.weight.data.zero_()
    run = torch.zeros(1, SLOTS, WIDTH)
    run[0, 3:5] = past.packed[:2]
    here, later, backwards = (
        model.queries(with_vectors(past, x)) for x in (run, run.roll(1, 1), run.flip(1))
    )
    assert same(here, later)
    assert not same(here, backwards)


def test_sli_rec_tells_seconds_from_minutes_in_the_short_term_only():
    model, past, e = network("sli-rec"), history(SLOTS), items(1, 2).vectors
    short, long = model.short_term(past, e), model.long_term(past)
    for age in (past.age / 60, past.age + 600):  # Other intervals; then the same intervals and other spans.
        assert not same(short, model.short_term(replace(past, age=age), e))
        assert same(long, model.long_term(replace(reversed_order(past), age=age)))
    assert not same(short[0, 0], short[0, 1])


def mixed_and_its_parts(name, past, candidates, bias=None):
    """What the predictor is given as the user's interest, and the long- and short-term ones."""
    model, e, seen = network(name), candidates.vectors, []
    past = replace(past, user=past.user.repeat(1, model.user_vectors))
    if bias is not None:
        (model.mixture if name == "sli-rec" else model.mixture.layers)[-1].bias.data.fill_(bias)
    model.predictor.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][..., :WIDTH]))
    model(past, candidates)
    parts = (
        (model.long_term(past), model.short_term(past, e)) if name == "sli-rec" else model.interests(past, e)
    )
    return seen[0], *parts


@pytest.mark.parametrize(("name", "towards_long"), [("sli-rec", -40), ("clsr", 40)])
def test_the_adaptive_mix_reaches_from_the_long_term_to_the_short(name, towards_long):
    past, candidates = history(SLOTS, 5), items(2, 3)
    mixed, long, short = mixed_and_its_parts(name, past, candidates, towards_long)
    assert same(mixed, long) and not same(mixed, short)
    mixed, long, short = mixed_and_its_parts(name, past, candidates, -towards_long)
    assert same(mixed, short) and not same(mixed, long)


@pytest.mark.parametrize("name", ["sli-rec", "clsr"])
def test_the_adaptive_mix_has_one_share_for_each_history_and_candidate(name):
    mixed, long, short = mixed_and_its_parts(name, history(SLOTS, 5), items(2, 3))
    share = ((mixed - short) * (long - short)).sum(2) / (long - short).square().sum(2)
    assert same(mixed, short + share[..., None] * (long - short))
    assert ((share > 0) & (share < 1)).all()
    assert share.flatten().sort().values.diff().min() > 1e-5


def test_clsr_has_a_user_vector_for_each_interest_and_asks_the_short_term_with_the_candidate():
    model, e = network("clsr"), items(1, 2).vectors
    past = history_for(model, 2)
    long, short = model.interests(past, e)
    assert model.embeddings.users.shape[1] == 2 * WIDTH
    assert not same(short[0, 0], short[0, 1])
    for signs, changes_long in (([-1, 1], True), ([1, -1], False)):
        user = past.user * torch.tensor(signs).repeat_interleave(WIDTH)
        other_long, other_short = model.interests(replace(past, user=user), e)
        assert same(long, other_long) != changes_long
        assert same(short, other_short) == changes_long


def test_clsrs_discrepancy_loss_rewards_distance_between_a_users_two_vectors():
    model = network("clsr", contrast_weight=0)
    past = replace(history(SLOTS), user=torch.tensor([[1.0] * WIDTH + [4.0] * WIDTH]))
    assert model.training_scores(step(past, items(1, 2)))[1].item() == pytest.approx(-0.01 * 9)


def test_clsrs_mixture_reads_the_time_since_the_last_event():
    model, e = network("clsr"), items(1, 2).vectors
    past = history_for(model, SLOTS)
    interests = model.interests(past, e)
    later = replace(past, age=past.age + 10**7)
    assert not same(model.score(*interests, past, e), model.score(*interests, later, e))


def test_clsrs_contrast_ties_each_interest_to_its_own_mean():
    model, past = network("clsr", margin=0.1), history(SLOTS, 2)
    of_all, of_recent = masked_mean(past.vectors, past.mask), past.vectors[:, -3:].mean(1, keepdim=True)
    apart = float((of_all - of_recent)[0].norm())
    assert model.contrast(of_all, of_recent, past) == 0
    assert model.contrast(of_recent, of_all, past) == pytest.approx(4 * (apart + 0.1))


def test_sum_writes_to_the_events_own_channel_and_to_the_highway():
    model, past = network("sum"), history(SLOTS)
    model.heads.weight.data *= 1e4
    memory = model.memory(past, every=True)[0]
    for slot, channel in list(enumerate(model.heads(past.packed).argmax(1).tolist()))[1:]:
        assert [k for k in range(5) if not same(memory[slot, k], memory[slot - 1, k])] == [channel, 4]


def test_sum_writes_a_repeat_more_weakly():
    model, x = network("sum"), torch.eye(WIDTH)[None, [0, 1, 1]]
    model.debuff.data.fill_(math.log(0.5))
    assert same(model.addresses(x)[1][0, :, -1], torch.tensor([1, 1, 0.5]))


@pytest.mark.parametrize("name", ["comirec-dr", "comirec-sa"])
def test_comirec_scores_by_the_best_of_several_interests_and_knows_positions(name):
    model, past, candidates = network(name), history(SLOTS), items(1, 30)
    products = candidates.vectors @ model.queries(past).transpose(1, 2)
    assert same(model(past, candidates), products.amax(2))
    assert len(products.argmax(2).unique()) > 1
    assert not same(model.queries(past), model.queries(reversed_order(past)))


def test_routing_sends_events_to_the_interest_on_which_they_agree():
    votes = torch.zeros(2, 4, WIDTH)
    votes[0, :2, 0] = votes[1, 2:, 1] = 2
    votes[0, 2:, 2] = votes[1, :2, 3] = torch.tensor([2.0, -2.0])
    shares = network("comirec-dr", interests=2).route(votes)[:, 0]
    assert same(shares.sum(0), torch.ones(4))
    assert min(*shares[0, :2], *shares[1, 2:]) > 0.9


def test_mgnms_levels_are_convolutions_over_a_graph_that_depends_on_the_user():
    model, past = network("mgnm"), history(5)
    x = past.packed * WIDTH**0.5
    graph = ((x[:, None] * x) @ past.user[0]).sigmoid()
    scale = graph.sum(1).rsqrt().diag()
    expected = torch.nn.functional.leaky_relu(
        model.convolution((torch.eye(5) + scale @ graph @ scale) @ x), 0.2
    )
    levels, density = model.levels(past)
    assert len(levels) == 3
    assert same(levels[1][0, -5:], expected)
    assert same(density, graph.mean())


def test_mgnms_routing_splits_each_event_among_the_interests_with_a_matrix_for_each_position():
    capsules, past = network("mgnm").capsules, history(SLOTS)
    x, logits = past.packed, torch.zeros(4, SLOTS)
    matrices = capsules.votes.matrices.unflatten(2, (4, WIDTH))
    ordered = x + capsules.order(torch.cat((x, torch.ones(SLOTS, 1)), 1))[0]
    for events in (x, ordered, ordered):
        votes = torch.einsum("li,likj->klj", events, matrices)
        found = squash((logits.softmax(0)[..., None] * votes).sum(1))
        logits = logits + (votes * found[:, None]).sum(2)
    assert not same(matrices[0], matrices[1])
    assert same(capsules(past.vectors, past.mask)[0], (found[:, None] @ capsules.outputs)[:, 0].relu())


def test_mgnms_levels_share_one_capsule_network():
    model, past = network("mgnm"), history(SLOTS)
    first, second, third = model.interests([past.vectors] * 3, past.mask).chunk(3, 1)
    assert same(first, second) and same(first, third)


def test_mgnm_takes_the_best_level():
    model, past, candidates = network("mgnm"), history(SLOTS), items(1, 30)
    by_level = model.level_scores(model.queries(past), candidates.vectors)
    assert same(model(past, candidates), by_level.amax(1))
    assert len(by_level.argmax(1).unique()) > 1


def test_mgnm_keeps_one_graph_for_the_backward_pass_at_length_250():
    model, graphs = network("mgnm", history_length=250).train(), set()

    def note(tensor):
        if tensor.shape.count(250) > 1:
            graphs.add((tensor.untyped_storage().data_ptr(), tensor.numel()))
        return tensor

    past = history(250, 200, slots=250)
    past.packed.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.training_scores(step(past, items(2, 5)))
    assert [size for _, size in graphs] == [2 * 250 * 250]
