"""A rebalance covers all that shares the placement, or changes nothing."""

import contextlib

import pytest
import torch
from torch.nn import Parameter
from torch.testing._internal.two_tensor import TwoTensor

import tokenyard as ty
from support.plain import assert_rows_close, assert_same, random_batch, random_weight
from support.ranks import on_exchanges, on_threads
from tokenyard import _reference
from tokenyard._rebalance.transfers import Mover

SHAPE = {"num_experts": 6, "top_k": 2, "hidden": 64, "max_tokens": 64}
SWIGLU = ty.Activation("swiglu")
SWAPPED, RESIZED, REPLICATED = [[3, 4, 0], [5, 1, 2]], [[5, 0], [1, 2, 3, 4]], [[0, 1, 2, 3], [3, 4, 5, 0]]


def on_two(device, body, **arguments):
    return on_exchanges(2, device, body, own_streams=False, **SHAPE, **arguments)


def whole_layers(device, count=2):
    return [[random_weight(6, 48, 64, device), random_weight(6, 64, 24, device)] for _ in range(count)]


def share(whole, ex, make=lambda tensor: tensor):
    return [[make(weight[ex.local_experts]) for weight in layer] for layer in whole]


def assert_layers(layers, whole, ex, batch):
    for own, all_experts in zip(layers, whole, strict=True):
        out = ty.moe(*batch, *own, exchange=ex)
        assert_rows_close(out.detach(), _reference.moe(*batch, *all_experts, activation=SWIGLU))


def assert_holds(layers, whole, experts):
    for own, all_experts in zip(layers, whole, strict=True):
        for found, weight in zip(own, all_experts, strict=True):
            assert_same(found.detach(), weight[experts])


@pytest.mark.parametrize("placement", [SWAPPED, RESIZED], ids=str)
@pytest.mark.parametrize("how", ["first only", "each in turn", "each before any call"])
def test_every_layer_moves(how, placement, device):
    whole, batch = whole_layers(device), random_batch(16, 6, 2, 64, device)

    def body(ex):
        layers = share(whole, ex)
        if how != "each before any call":
            assert_layers(layers, whole, ex, batch)
        for target in (placement, [[0, 1, 2], [3, 4, 5]]):
            for layer in layers[:1] if how == "first only" else layers:
                ex.rebalance(target, layer)
            assert_holds(layers, whole, target[ex.rank])
            assert_layers(layers, whole, ex, batch)

    on_two(device, body)


@pytest.mark.parametrize("placement", [SWAPPED, RESIZED], ids=str)
def test_quantised_layers_and_those_used_through_views_and_casts_move(placement, device):
    whole, batch = whole_layers(device, 3), random_batch(16, 6, 2, 64, device)
    whole[2] = [random_weight(6, 64, 64, device), random_weight(6, 64, 32, device)]
    quantized = [ty.quantize(weight, "nvfp4") for weight in whole[2]]

    def body(ex):
        first, own = share(whole, ex)[0], ex.local_experts
        masters = [Parameter(weight[own].float()) for weight in whole[1]]
        transposed, small = whole[0][1][own].mT.contiguous(), [weight[own] for weight in quantized]

        def outs():
            layers = [
                (first[0].chunk(2, 1), transposed.mT),
                [one.bfloat16() for one in masters],
                small,
                first,
            ]
            return [ty.moe(*batch, *layer, exchange=ex).detach() for layer in layers]

        before = outs()
        for target in (placement, SWAPPED[::-1]):
            ex.rebalance(target, first)
            for found, expected in zip(outs(), before, strict=True):
                assert_same(found, expected)

    on_two(device, body, invariant=True)


@pytest.mark.parametrize("placement", [SWAPPED, RESIZED, REPLICATED, [[], range(6)]], ids=str)
@pytest.mark.parametrize("given", ["weights", "state too"])
def test_gradients_and_adams_state_move_and_training_goes_on(given, placement, device):
    (whole,), batches = whole_layers(device, 1), [random_batch(16, 6, 2, 64, device) for _ in range(2)]
    shares = [[Parameter(weight[own]) for weight in whole] for own in ([0, 1, 2], [3, 4, 5])]
    optimizers = [torch.optim.Adam(own, lr=0.01) for own in shares]

    def tensors(rank):
        state = optimizers[rank].state
        return [
            t.detach() for w in shares[rank] for t in (w, w.grad, state[w]["exp_avg"], state[w]["exp_avg_sq"])
        ]

    def body(ex):
        own, optimizer, batch = shares[ex.rank], optimizers[ex.rank], batches[ex.rank]
        # It keeps autograd's record of the weights' shapes alive.
        out = ty.moe(*batch, *own, exchange=ex)
        out.backward(batch.x)
        optimizer.step()
        before = [tensor.clone() for tensor in tensors(ex.rank)]
        ex.rebalance(placement, own if given == "weights" else (own, [optimizer.state[w] for w in own]))
        # The gradients are whole already, on every replica.
        ex.sum_replicas([weight.grad for weight in own])
        after = [tensor.clone() for tensor in tensors(ex.rank)]
        optimizer.step()
        optimizer.zero_grad()
        ty.moe(*batch, *own, exchange=ex).backward(batch.x)
        ex.sum_replicas([weight.grad for weight in own])
        optimizer.step()
        assert [optimizer.state[weight]["step"] for weight in own] == [3, 3]
        return before, after

    (first, after_0), (second, after_1) = on_two(device, body, training=True)
    for own, after in zip(placement, (after_0, after_1), strict=True):
        for found, *parts in zip(after, first, second, strict=True):
            assert_same(found, torch.cat(parts)[list(own)])


@pytest.mark.parametrize("load", ["copy_", "data", "new"])
def test_weights_left_behind_raise_until_they_are_loaded(load, device):
    whole, batch = whole_layers(device, 1), random_batch(16, 6, 2, 64, device)

    def body(ex):
        layers = share(whole, ex)
        assert_layers(layers, whole, ex, batch)
        ex.rebalance(SWAPPED)
        for use in (lambda: ty.moe(*batch, *layers[0], exchange=ex), lambda: ex.rebalance(RESIZED, layers)):
            with pytest.raises(ValueError, match="still holds experts"):
                use()
        got = ex.dispatch(*batch)
        with pytest.raises(ValueError, match="still holds experts"):
            ty.experts(got.rows, *layers[0], got.route.groups)
        fresh = share(whole, ex)
        for weight, new in zip(layers[0], fresh[0], strict=True) if load != "new" else ():
            (weight.data if load == "data" else weight).copy_(new)
        assert_layers(fresh if load == "new" else layers, whole, ex, batch)

    on_two(device, body)


def test_layer_that_had_made_no_call_raises_when_it_does(device):
    whole, batch = whole_layers(device), random_batch(16, 6, 2, 64, device)

    def body(ex):
        layers = share(whole, ex)
        ex.rebalance(SWAPPED, layers[0])
        assert_layers(layers[:1], whole[:1], ex, batch)
        with pytest.raises(ValueError, match="still holds experts"):
            ty.moe(*batch, *layers[1], exchange=ex)

    on_two(device, body)


def test_views_of_one_tensor_of_all_layers_move_together_or_not_at_all(device):
    whole, batch = whole_layers(device), random_batch(16, 6, 2, 64, device)

    def body(ex):
        stacked = [Parameter(torch.stack(weights)) for weights in zip(*share(whole, ex), strict=True)]

        def layers(tensors=stacked):
            return [[tensor[layer] for tensor in tensors] for layer in range(2)]

        assert_layers(layers(), whole, ex, batch)
        for weight in stacked:
            weight.grad = weight.detach().clone()
        with pytest.raises(ValueError, match="Give the weights of every layer"):
            ex.rebalance(SWAPPED, layers()[0])
        assert_holds(layers(), whole, ex.local_experts)
        ex.rebalance(SWAPPED, layers())
        assert_holds(layers([weight.grad for weight in stacked]), whole, SWAPPED[ex.rank])
        assert_layers(layers(), whole, ex, batch)

    on_two(device, body)


@pytest.mark.parametrize(
    ("odd", "error", "message"),
    [
        (lambda weight: TwoTensor(weight, weight.clone()), TypeError, "has a TwoTensor"),
        (lambda weight: weight[:1], ValueError, "this rank's 3 experts"),
        (lambda weight: weight.view(torch.float16), ValueError, "order_and_types_of_weights"),
        (lambda _: "down", TypeError, "has a str"),
    ],
    ids=["subclass", "shape", "type", "no tensor"],
)
def test_one_ranks_bad_weight_raises_on_all_before_any_change(odd, error, message, device):
    whole, batch = whole_layers(device, 1), random_batch(16, 6, 2, 64, device)

    def body(ex):
        layers, before = share(whole, ex), ex.placement
        gate_up, down = layers[0]
        with pytest.raises(error, match=message):
            ex.rebalance(RESIZED, (gate_up, odd(down) if ex.rank == 1 else down))
        assert ex.placement == before
        assert_layers(layers, whole, ex, batch)

    on_two(device, body)


def test_peer_that_comes_after_a_refusal_hears_of_it():
    made = on_threads(2, "cpu", lambda member: ty.Exchange(member, device="cpu", timeout=0.5, **SHAPE))
    for ex, weights in zip(made, ("down", torch.zeros(3)), strict=True):
        with pytest.raises(TypeError, match="has a str"):
            ex.rebalance(SWAPPED, weights)
    moved = on_threads(2, "cpu", lambda m: made[m.rank].rebalance(SWAPPED, torch.arange(3) + 3 * m.rank))
    assert [own.tolist() for own in moved] == SWAPPED


@pytest.mark.parametrize("placement", [SWAPPED, RESIZED], ids=str)
def test_rank_that_fails_midway_changes_nothing_and_all_hear_why(placement, device, monkeypatch):
    whole, batch, all_to_all = whole_layers(device), random_batch(16, 6, 2, 64, device), Mover.all_to_all
    trades = iter(range(100))

    def failing(mover, *arguments):
        if mover._rank == 1 and next(trades) == 2:
            raise torch.OutOfMemoryError("no room")
        return all_to_all(mover, *arguments)

    monkeypatch.setattr(Mover, "all_to_all", failing)

    def body(ex):
        layers, before = share(whole, ex), ex.placement
        # Ranks that share a stream wait on the host, where only the deadline reaches them.
        with pytest.raises(RuntimeError, match="no room" if device == "cpu" or ex.rank == 1 else "rank 1"):
            ex.rebalance(placement, layers)
        assert ex.recover() == []
        assert ex.placement == before
        assert_holds(layers, whole, before[ex.rank])
        ex.rebalance(placement, layers)
        assert_layers(layers, whole, ex, batch)

    on_two(device, body, timeout=5)


class BreakingStore:
    """A dict that all ranks share. Once `left` is set, it fails after so many writes, until it is cleared."""

    def __init__(self, values):
        self.values, self.left = values, None

    def set(self, key, value):
        self.get(key)
        self.values[key] = value
        self.left = self.left and self.left - 1

    def get(self, key):
        if self.left == 0:
            raise OSError("the store is out of reach")
        return self.values.get(key)

    def limit_waits(self, seconds):
        pass


@pytest.mark.parametrize(("placement", "steps"), [(SWAPPED, 7), (RESIZED, 10)], ids=["swapped", "resized"])
def test_weights_and_placement_agree_after_a_failure_at_any_step(placement, steps):
    whole, batch = whole_layers("cpu"), random_batch(16, 6, 2, 64, "cpu")
    outcomes = set()
    for writes in range(2, steps + 1):
        values = {}
        stores = [BreakingStore(values) for _ in range(2)]

        def body(member, stores=stores, writes=writes):
            group = ty.group.RankGroup(member.rank, 2, stores[member.rank])
            with ty.Exchange(group, device="cpu", timeout=0.5, **SHAPE) as ex:
                layers = share(whole, ex)
                stores[ex.rank].left = writes if ex.rank == 1 else None
                with contextlib.suppress(OSError, RuntimeError):
                    ex.rebalance(placement, layers)
                stores[ex.rank].left = None
                assert_holds(layers, whole, ex.local_experts)
                switched = ex.placement == placement
                assert ex.recover(timeout=20) == []
                assert_holds(layers, whole, ex.local_experts)
                assert_layers(layers, whole, ex, batch)
                return switched

        outcomes.add(tuple(on_threads(2, "cpu", body)))
    assert outcomes >= {(False, False), (True, True)}
    assert (True, False) in outcomes or placement is RESIZED


def replicated_training(device, train):
    """Returns the whole weights, the batches, and train(ex, weights, backward) of each rank."""
    (whole,), batches = whole_layers(device, 1), [random_batch(16, 6, 2, 64, device) for _ in range(2)]
    shares = [[Parameter(weight[own]) for weight in whole] for own in REPLICATED]

    def body(ex):
        own, batch = shares[ex.rank], batches[ex.rank]
        return train(ex, own, lambda: ty.moe(*batch, *own, exchange=ex).backward(batch.x))

    return whole, batches, on_two(device, body, placement=REPLICATED, training=True)


def test_forgotten_sum_of_replicas_raises(device):
    def train(ex, weights, backward):
        optimizer, before = torch.optim.SGD(weights, lr=0.1), [weight.detach().clone() for weight in weights]
        backward()
        for forgetful in (optimizer.step, lambda: ex.rebalance(SWAPPED, weights)):
            with pytest.raises(ValueError, match=r"Call sum_replicas\(\)"):
                forgetful()
        assert_same([weight.detach() for weight in weights], before)
        ex.sum_replicas([weight.grad for weight in weights])
        optimizer.step()
        backward()
        with torch.no_grad():
            weights[0] -= 0.1 * weights[0].grad
        with pytest.raises(ValueError, match=r"Call sum_replicas\(\)"):
            backward()

    replicated_training(device, train)


def test_gradients_that_accumulate_over_two_sums_count_once(device):
    def train(ex, weights, backward):
        for _ in range(2):
            backward()
            ex.sum_replicas([weight.grad for weight in weights])
        return [weight.grad for weight in weights]

    whole, batches, found = replicated_training(device, train)
    exact = [weight.double().requires_grad_() for weight in whole]
    for x, ids, weights in batches * 2:
        _reference.moe(x.double(), ids, weights.double(), *exact, activation=SWIGLU).backward(x.double())
    for own, gradients in zip(REPLICATED, found, strict=True):
        for gradient, weight in zip(gradients, exact, strict=True):
            assert_rows_close(gradient.flatten(1), weight.grad[own].flatten(1))
