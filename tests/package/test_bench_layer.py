"""The parts of `tokenyard bench layer` that need no GPU."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

import tokenyard as ty
from tokenyard import _reference, cli, compat
from tokenyard.bench import layer_cells, layer_table, layer_targets, peers
from tokenyard.bench.layer_cells import LAYERS, LINES, MAIN_LINES, Batch, Line, Selection
from tokenyard.bench.layer_inputs import Experts, Tokens, sample
from tokenyard.bench.plot import draw_layer
from tokenyard.bench.results import Results
from tokenyard.models import Model

DEEPSEEK = "deepseek-v3-share"
DEEPSEEK_EXPERT = 3 * 7168 * 2048  # Its weights.


@pytest.mark.parametrize(
    ("line", "tokens", "expert_bytes", "us"),
    [
        (Line(DEEPSEEK, "fp8_block", "fp8"), 1, DEEPSEEK_EXPERT, 117),  # Reads 8 experts.
        (Line(DEEPSEEK, "mxfp4", "bf16"), 128, DEEPSEEK_EXPERT * 17 / 32, 245),  # Reads all 32.
        (Line(DEEPSEEK, "mxfp4", "bf16"), 8192, DEEPSEEK_EXPERT * 17 / 32, 7310),
        (Line(DEEPSEEK, "mxfp4", "fp8_row"), 8192, DEEPSEEK_EXPERT * 17 / 32, 3979),
    ],
)
def test_limit_is_the_longer_of_reading_the_used_experts_and_multiplying(line, tokens, expert_bytes, us):
    ids, _ = layer_cells.route(LAYERS[line.model], Batch("uniform", tokens))
    assert round(layer_cells.limit_us(line, ids, expert_bytes)) == us


@pytest.mark.parametrize("routing", layer_cells.ROUTINGS)
def test_routing_gives_each_token_distinct_experts_and_is_the_same_in_every_run(routing):
    ids, weights = layer_cells.route(LAYERS[DEEPSEEK], Batch(routing, 512))
    assert all(len(set(row)) == 8 and set(row) <= set(range(32)) for row in ids.tolist())
    torch.testing.assert_close(weights.sum(1), torch.ones(512))
    assert torch.equal(ids, layer_cells.route(LAYERS[DEEPSEEK], Batch(routing, 512))[0])


@pytest.mark.parametrize(("routing", "chances"), [("uniform", [3, 3, 3, 3]), ("zipf", [12, 6, 4, 3])])
def test_experts_are_as_popular_as_the_routing_says(routing, chances):
    ids, _ = layer_cells.route(Model(4, 1, 8, 8), Batch(routing, 50_000))
    shares = ids.flatten().bincount().sort(descending=True).values / 50_000
    assert shares.tolist() == pytest.approx([chance / sum(chances) for chance in chances], rel=0.03)


def test_float64_results_are_those_of_each_batchs_sample():
    model = Model(4, 2, 64, 32)
    stacks = [ty.quantize(torch.randn(4, 64, k), "mxfp4") for k in (64, 32)]
    experts = Experts(model, "mxfp4", *stacks)
    batches = [Tokens(torch.randn(n, 64), *layer_cells.route(model, Batch("zipf", n))) for n in (1, 100)]
    for (x, *routing), exact in zip(batches, experts.exact(batches), strict=True):
        plain = [stack.dequantize() for stack in stacks]
        whole = _reference.moe(x.double(), *routing, *plain, activation=model.activation)
        torch.testing.assert_close(exact, sample(whole))
        torch.testing.assert_close(exact[-1], whole[-1])
    assert experts.expert_bytes == 3 * 64 * 32 * 17 / 32


@pytest.mark.parametrize("spoilt", [0.0, torch.nan])
def test_one_wrong_row_makes_a_wrong_result(spoilt):
    exact = torch.randn(200, 64, dtype=torch.float64)
    found = 1.04 * exact
    assert layer_table.check(found, exact, "fp8") == {"error": pytest.approx(0.04)}
    assert "failure" in layer_table.check(found, exact, "bf16")
    found[7] = spoilt
    assert "failure" in layer_table.check(found, exact, "fp8")


def cell(line, batch, **changes):
    """By default it meets every target."""
    us = 50.0 + batch.tokens
    ours = {"us": us, "error": 0.01, "scratch_mib": 0.1 * batch.tokens} | changes.pop("ours", {})
    runs = {"tokenyard": ours, "triton": {"us": 1.2 * us, "error": 0.01}} | changes
    named = {"section": "table", **line._asdict(), **batch._asdict(), "limit_us": 10.0}
    return named | layer_table.summary(runs)


def table(changed=None, **changes):
    cells = [(line, batch) for line in LINES for batch in Selection().batches]
    return Results("a GPU", 3000.0, [cell(*one, **(changes if one == changed else {})) for one in cells])


def missed(results):
    layer_targets.judge(results)
    return [target["what"] for target in results.targets if not target["met"]]


MAIN = MAIN_LINES[0], Batch("uniform", 8192)
FASTER = {"marlin": {"us": 8000.0, "error": 0.01}}


def at(weights, rows="bf16"):
    return Line(DEEPSEEK, weights, rows), Batch("uniform", 8192)


@pytest.mark.parametrize(
    ("changed", "changes", "target"),
    [
        (MAIN, FASTER, "main table: × the best peer"),
        ((MAIN_LINES[0], Batch("zipf", 8192)), FASTER, "other cells: × the best peer"),
        (at("int4_g128_zp"), FASTER, "INT4: × the best peer"),
        (at("fp8_row", "fp8_row"), FASTER, "FP8 by row: × the best peer"),
        (MAIN, {"triton": {"us": 1e6, "error": 0.009}}, "error: × the best peer's"),
        (at("mxfp4"), {"ours": {"us": 6900.0}}, "any format: × block FP8 or MXFP4"),
        (at("fp8_block", "fp8"), {"ours": {"us": 6900.0}}, "any format: × block FP8 or MXFP4"),
        (MAIN, {"ours": {"us": 8700.0}}, "time a token: × a smaller batch's"),
        (MAIN, {"ours": {"scratch_mib": 900.0}}, "scratch a token: × a smaller batch's"),
        (MAIN, {"ours": {"failure": "WRONG result"}}, "cells that tokenyard refused or got wrong"),
    ],
)
def test_one_bad_cell_misses_its_target_and_no_other(changed, changes, target):
    assert missed(table(changed, **changes)) == [target]


def test_mean_is_judged_on_all_35_cells_or_not_at_all(capsys):
    whole = table()
    assert missed(whole) == []
    assert [t["value"] for t in whole.targets if "mean" in t["what"]] == [pytest.approx(1.2)]
    part = table(MAIN, triton={"failure": "vllm is not installed"})
    assert missed(part) == []
    assert not any("mean" in target["what"] for target in part.targets)
    assert "Not judged, with 34 of its 35 cells" in capsys.readouterr().out


def test_wrong_and_missing_peers_are_printed_and_are_never_the_best(capsys):
    wrong = {"us": 1.0, "error": 0.9, "failure": "WRONG result"}
    absent = {"failure": "humming is not installed"}
    rows = [
        cell(MAIN_LINES[0], Batch("uniform", 1), marlin=wrong, humming=absent),
        cell(MAIN_LINES[0], Batch("uniform", 16), marlin={"us": 33.0, "error": 0.02}, humming=absent),
    ]
    assert [row["peer_us"] for row in rows] == pytest.approx([61.2, 33.0])
    layer_table.print_line(rows)
    printed = capsys.readouterr().out
    assert "1.0 (90.00%) WRONG" in printed
    assert "marlin at [1] tokens: WRONG result" in printed
    assert "humming: humming is not installed" in printed


def test_peer_says_why_it_cannot_run(monkeypatch):
    assert "formats" in peers.why_not(peers.PEERS["marlin"], "mxfp4", "fp8_row")
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert peers.why_not(peers.PEERS["marlin"], "mxfp4", "bf16") == "vllm is not installed"


def test_stand_in_is_never_timed_as_deep_gemm(monkeypatch, tmp_path):
    (tmp_path / "vllm.py").touch()
    for folder in (tmp_path, compat.path()):
        monkeypatch.syspath_prepend(folder)
    assert "stand-in" in peers.why_not(peers.PEERS["deep_gemm"], "fp8_block", "fp8")


def test_two_builds_are_compared_by_the_same_cells_whichever_peer_was_best(tmp_path):
    read_times = runpy.run_path(str(Path(__file__).parents[2] / ".ci/compare"))["read_times"]
    for name, results in {"old": table(), "new": table(MAIN, **FASTER)}.items():
        results.write(tmp_path / name)
    old, new = read_times(tmp_path / "old"), read_times(tmp_path / "new")
    assert old.keys() == new.keys()
    assert new["table qwen3-30b bf16 bf16 uniform 8192: us"] == 8242


@pytest.mark.parametrize("changes", [{}, {"triton": {"failure": "none"}}, {"ours": {"failure": "refused"}}])
def test_plot_is_drawn_with_peers_or_without(tmp_path, changes):
    draw_layer(Results("a GPU", 3000.0, [cell(*MAIN, **changes)]), tmp_path / "layer.png")
    assert (tmp_path / "layer.png").stat().st_size > 0


def test_selection_keeps_the_lines_and_batches_that_it_names():
    selection = Selection(
        models=["gpt-oss-120b", "qwen3-30b"], formats=["mxfp4"], tokens=[7, 2], routings=["zipf"]
    )
    assert selection.lines == [("gpt-oss-120b", "mxfp4", "bf16"), ("gpt-oss-120b", "mxfp4", "fp8_row")]
    assert selection.batches == [("zipf", 2), ("zipf", 7)]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("layer --models gpt-2", "kimi-k3-share"),
        ("layer --formats int3", "int4_g32"),
        ("layer --peers cublas", "humming"),
        ("layer --tokens 0", "at least 1"),
        (
            "layer --models qwen3-30b --formats mxfp4",
            "no mxfp4 weights for qwen3-30b. Choose from bf16, fp8_block",
        ),
        ("gemm --tokens 16", "--tokens is only for `layer`"),
        ("layer --device cpu --peers", "--peers is only for `layer` on a GPU"),
    ],
)
def test_bad_options_say_what_would_work(args, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tokenyard", "bench", *args.split()])
    monkeypatch.setattr(cli.os, "environ", dict(cli.os.environ))
    with pytest.raises(SystemExit) as stopped:
        cli.main()
    assert message in f"{stopped.value} {capsys.readouterr().err}"
