"""On Hopper the first GEMM may gather its rows, and the second starts before the first ends. No bit changes."""

import pytest
import torch

import tokenyard as ty
from support.plain import assert_same, make_groups, make_weights, random_batch

pytestmark = pytest.mark.gpu
each_format = pytest.mark.parametrize(
    ("format", "rows_format"),
    [(None, None), ("fp8_block", None), ("fp8_row", None), ("mxfp4", None), ("mxfp4", "fp8_row")],
)


def layer_of(format, rows_format, *shape):
    return [ty.repack(w, rows_format) for w in make_weights(format, "cuda", *shape)]


def in_part_of_the_gpu():
    """Such a call dispatches its rows, and starts no kernel early."""
    return {"sms": torch.cuda.get_device_properties().multi_processor_count - 2}


@pytest.mark.memcheck
@each_format
@pytest.mark.parametrize("tokens", [7, 600])
def test_gathered_rows_give_the_bits_of_dispatched_ones(tokens, format, rows_format, device):
    """The rows end inside a stage, are not dense, and one expert has more than its tile was sized for."""
    layer = layer_of(format, rows_format, 64, 704, 128)
    x, ids, weights = random_batch(tokens, 64, 3, 720, device)
    ids[:, 1], ids[::5, 2] = 9, -1
    arguments = (x[:, 16:], ids, weights, *layer)
    assert_same(ty.moe(*arguments, invariant=True), ty.moe(*arguments, **in_part_of_the_gpu()))


@each_format
@pytest.mark.parametrize("tokens", [40, 3000])
def test_second_gemm_never_reads_rows_that_the_first_has_yet_to_write(tokens, format, rows_format, device):
    """Each call has new tokens, so what the one before left in the same scratch memory is wrong."""
    layer = layer_of(format, rows_format, 48, 2048, 896)
    for _ in range(20):
        batch = random_batch(tokens, 48, 4, 2048, device)
        found = ty.moe(*batch, *layer, invariant=True)
        assert_same(found, ty.moe(*batch, *layer, **in_part_of_the_gpu()))


@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_large_experts_may_write_over_their_rows(format, device):
    layer = layer_of(format, None, 16, 4096, 1536)
    groups = make_groups([1000 + 37 * group for group in range(16)], device, expected_rows=1300)
    for _ in range(5):
        rows = torch.randn(int(groups.counts.sum()), 4096, dtype=torch.bfloat16, device=device)
        given = rows.clone()
        ty.experts(rows, *layer, groups, out=rows)
        assert_same(rows, ty.experts(given, *layer, groups, **in_part_of_the_gpu()))


@pytest.mark.parametrize("rows_format", [None, "fp8", "fp8_row"])
def test_most_slots_that_are_sorted_give_the_bits_of_dispatched_ones(rows_format, device):
    layer = make_weights("mxfp4", device, 9, 576, 64)
    batch = random_batch(1 << 14, 9, 8, 576, device)
    assert "sort the rows" in str(ty.explain(ty.moe, *batch, *layer, format=rows_format))
    found = ty.moe(*batch, *layer, format=rows_format)
    assert_same(found, ty.moe(*batch, *layer, format=rows_format, **in_part_of_the_gpu()))
