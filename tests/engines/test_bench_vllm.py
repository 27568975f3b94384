"""The verdicts of `tokenyard bench vllm`, which need no engine."""

import math

import pytest
import torch

from tokenyard.bench import vllm_accuracy, vllm_engine, vllm_models
from tokenyard.bench.results import Results


def outputs(error, shift, first_token=1):
    forced = {"decode": [-5 + shift, -6 - shift]}
    step = sorted([(1, -1.0), (2, -1.25)], key=lambda pair: pair[0] != first_token)
    return vllm_accuracy.Outputs([[0.01, error]], [error, -error], forced, [[[(9, -1.0)], step]])


@pytest.mark.parametrize(
    ("ours", "met"),
    [
        (outputs(0.01, 0.1), [True, True]),
        (outputs(0.012, 0.1), [False, True]),
        (outputs(math.nan, 0.1), [False, True]),
        (outputs(0.01, 0.3), [True, False]),
        (outputs(0.01, math.nan), [True, False]),
    ],
)
def test_tokenyard_is_judged_by_the_closest_peer_and_by_the_peers_own_difference(ours, met):
    results = Results("", 0)
    engines = {"tokenyard": ours, "stock": outputs(0.02, 0), "other": outputs(0.01, 0.2, first_token=2)}
    vllm_accuracy.compare(results, "case", engines)
    assert [target["met"] for target in results.targets] == met
    assert [(row["parted"], row.get("first_step")) for row in results.section("tokens")] == [
        (0, None),
        (1, 2),
        (1, 2),
    ]


def test_differences_are_on_the_scale_of_the_peers_own():
    results = Results("", 0)
    engines = {
        name: outputs(error, 0)._replace(forced={"prefill": [logprob]})
        for name, error, logprob in (("tokenyard", 0.01, -5.5), ("stock", 0.02, -6), ("other", 0.025, -6.25))
    }
    vllm_accuracy.compare(results, "case", engines)
    assert [row["layer"] for row in results.section("tokens")] == pytest.approx([0.01, 0.015, 0.005])
    assert [target["value"] for target in results.targets] == [1, 2]


def test_a_cases_engines_share_the_gpu_unless_they_cannot_fit():
    cases = [case for case in vllm_models.CASES.values() for _ in range(4)]
    groups = vllm_engine._groups([vllm_engine._Run(case, "", None) for case in cases], 84 * 10**9)
    assert [[run.case.name for run in group] for group in groups] == [
        ["qwen3-30b-bf16"] * 4,
        ["qwen3-30b-fp8_block"] * 4 + ["qwen3-30b-mxfp4"] * 4,
        ["kimi-k3-mxfp4"] * 3,
        ["kimi-k3-mxfp4"],
    ]


def test_cell_is_the_fastest_round_beside_that_of_the_best_peer():
    results, measurements = Results("", 0), vllm_engine._Measurements()
    rounds = {"tokenyard": [30, 10, 30], "stock": [13, 13, 13], "other": [40, 12, 40]}
    measurements.times[vllm_models.CASES["qwen3-30b-bf16"], "decode 1"].update(rounds)
    measurements.report(results)
    assert [(row["us"], row["peer"], row["peer_us"]) for row in results.section("engine")] == [
        (10, "other", 12)
    ]
    assert [target["value"] for target in results.targets] == pytest.approx([1.2, 1.2, 0])


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "mxfp4"])
def test_random_weights_depend_only_on_their_name_and_keep_values_near_1(device, format):
    def values(name):
        matrix = vllm_models.matrix(name, 256, 512, format, torch.device(device))
        return matrix.float() if format == "bf16" else matrix.dequantize()

    assert torch.equal(values("a"), values("a"))
    assert not torch.equal(values("a"), values("b"))
    assert 0.5 < values("a").std() * 512**0.5 < 2
