"""`tokenyard doctor --cluster` checks every path, and writes one report."""

import contextlib
import io
import os
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tokenyard as ty
from support.ranks import free_port, on_processes, torchrun
from tokenyard import cli, doctor
from tokenyard._ops.moe import Moe
from tokenyard.doctor import deep_ep_steps, launch, steps
from tokenyard.doctor.cluster import Options

STEPS = (
    "FP8 dispatch",
    "BF16 dispatch",
    "BF16 dispatch + combine",
    "layer",
    "layer, 1 wave",
    "layer, 8 waves",
)


def table_of(report):
    """Each cell, by its tokens, step, mode and path."""
    lines = report.split("Microseconds a call")[1].split("  A time means")[0].splitlines()[1:]
    heading, *rows = (re.split(" {2,}", line.strip()) for line in lines)
    return {
        (int(row[0]), *row[1:3], path): cell
        for row in rows
        for path, cell in zip(heading[3:], row[3:], strict=True)
    }


def under_slurm(group, port, device, options, prepare=None, timeout=20):
    rank, size = group.rank(), group.size()
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_STEP_NUM_TASKS=str(size))
    # NCCL refuses two ranks of one host on one GPU.
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=port, NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo"
    )
    os.environ.update(NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME="lo", NVSHMEM_REMOTE_TRANSPORT="none")
    steps.SAMPLES, steps.SMALL_CALLS = 1, 2
    if prepare:
        prepare(rank)
    with contextlib.redirect_stdout(io.StringIO()):
        return doctor.run(device, timeout, options)


def report_of(size, folder, *more, device="cpu", tokens=(5,), **options):
    """Whether each rank passed, and the report."""
    chosen = Options(folder / "report.txt", tokens=tokens, **options)
    passed = on_processes(size, under_slurm, free_port(), device, chosen, *more)
    return passed, chosen.report.read_text()


def test_one_command_checks_and_times_each_path_of_cpu_ranks(tmp_path):
    path = tmp_path / "report.txt"
    said = torchrun(3, "-m", "tokenyard", "doctor", "--cluster", "--device", "cpu", "--report", str(path))
    report = path.read_text()
    assert report in said
    for line in (
        "default: One host",
        "two_hosts: 2 hosts",
        "nvshmem: Not run, because it is for GPUs",
        "No problem",
    ):
        assert line in report
    table = table_of(report)
    assert set(table) == {
        (tokens, step, "eager", path)
        for tokens in (4, 300)
        for step in STEPS
        for path in ("default", "two_hosts")
    }
    assert all(float(cell) > 0 for cell in table.values())


@pytest.mark.gpu
@pytest.mark.alone
def test_each_path_of_gpu_ranks_is_exact_eagerly_and_in_a_graph(device, tmp_path):
    passed, report = report_of(2, tmp_path, device=device, tokens=(8, 600))
    print(report)
    assert passed == [True] * 2, report
    table = table_of(report)
    assert {case[2:] for case in table} == {
        (mode, path)
        for mode in ("eager", "graph")
        for path in ("default", "host_windows", "two_hosts", "nvshmem")
    }
    assert all(float(cell) > 0 for cell in table.values())


def spoil_across_hosts(rank):
    """One value of one rank's results, only on the path that has two hosts."""

    def spoiled(call, part):
        def wrong(*args, **options):
            result = call(*args, **options)
            if rank == 1 and "TOKENYARD_HOST_ID" in os.environ:
                part(result).view(torch.uint8)[0, 2] ^= 1
            return result

        return wrong

    ty.Exchange.dispatch = spoiled(ty.Exchange.dispatch, lambda got: got.rows.data)
    ty.Exchange.combine = spoiled(ty.Exchange.combine, lambda out: out)
    ty.moe = spoiled(ty.moe, lambda out: out)


def test_one_wrong_bit_is_found_in_each_step(tmp_path):
    passed, report = report_of(2, tmp_path, spoil_across_hosts)
    assert passed == [False] * 2
    wrong = {(step, path) for (_, step, _, path), cell in table_of(report).items() if cell == "WRONG"}
    assert wrong == {(step, "two_hosts") for step in STEPS}
    assert "rank 1: The path two_hosts gave wrong results" in report


def spoil_waves(_rank):
    """Only the native layer has waves."""
    right = Moe.run

    def run(call):
        out, empty = right(call)
        return out + (os.environ.get("TOKENYARD_WAVES") == "8"), empty

    Moe.run = run


def test_fault_in_the_pipeline_alone_is_found(tmp_path):
    _, report = report_of(2, tmp_path, spoil_waves, paths=["default"])
    assert [step for (_, step, _, _), cell in table_of(report).items() if cell == "WRONG"] == [
        "layer, 8 waves"
    ]


def fail_on_one_host(rank):
    right = ty.moe

    def moe(*args, exchange=None, **options):
        if rank == 1 and exchange and not any(exchange.hosts):
            raise RuntimeError("no luck")
        return right(*args, exchange=exchange, **options)

    ty.moe = moe


def test_path_that_fails_on_one_rank_does_not_stop_the_next(tmp_path):
    passed, report = report_of(2, tmp_path, fail_on_one_host, 2)
    assert passed == [False] * 2
    assert "rank 1: The path default failed. RuntimeError: no luck" in report
    assert table_of(report)[5, "layer", "eager", "default"] == "-"
    assert float(table_of(report)[5, "layer", "eager", "two_hosts"]) > 0


def pretend_v2(_rank):
    """The stand-in has DeepEP's interface."""
    deep_ep_steps.why_absent = lambda: None


def pretend_v1(rank):
    import deep_ep

    pretend_v2(rank)
    del deep_ep.EPBuffer, deep_ep.ElasticBuffer


@pytest.mark.parametrize(("pretend", "buffer"), [(pretend_v2, "EPBuffer"), (pretend_v1, "Buffer")])
def test_deep_ep_is_checked_and_timed_too(pretend, buffer, tmp_path):
    passed, report = report_of(2, tmp_path, pretend, tokens=(5, 300), paths=["deep_ep"])
    assert passed == [True] * 2
    assert f"through its {buffer}.\n" in report
    table = table_of(report)
    assert set(table) == {(tokens, step, "eager", "deep_ep") for tokens in (5, 300) for step in STEPS[:3]}
    assert all(float(cell) > 0 for cell in table.values())


def test_stand_in_is_not_timed_as_deep_ep():
    assert "stand-in" in deep_ep_steps.why_absent()


def test_stand_in_of_another_installation_is_not_timed_either(tmp_path, monkeypatch):
    modules = tmp_path / "tokenyard/compat/modules"
    (modules / "deep_ep").mkdir(parents=True)
    (modules / "deep_ep/__init__.py").touch()
    (tmp_path / "link").symlink_to(modules)
    monkeypatch.delitem(sys.modules, "deep_ep", raising=False)
    monkeypatch.syspath_prepend(tmp_path / "link")
    assert "stand-in" in deep_ep_steps.why_absent()


def test_slurm_names_the_first_machine(tmp_path):
    scontrol = tmp_path / "scontrol"
    slurm = {
        "SLURM_PROCID": "9",
        "SLURM_LOCALID": "1",
        "SLURM_STEP_NUM_TASKS": "16",
        "SLURM_STEP_NODELIST": "n[4-5]",
    }
    with (
        mock.patch.dict(os.environ, slurm, clear=True, PATH=str(tmp_path)),
        pytest.raises(RuntimeError, match="Set MASTER_ADDR"),
    ):
        launch.is_launched()
    scontrol.write_text('#!/bin/sh\n[ "$*" = "show hostnames n[4-5]" ] && echo n4 && echo n5\n')
    scontrol.chmod(0o755)
    with mock.patch.dict(os.environ, slurm, clear=True, PATH=str(tmp_path)):
        assert launch.is_launched()
        assert [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")] == [
            "9",
            "1",
            "16",
            "n4",
        ]


@pytest.mark.parametrize(
    ("flags", "message"), [(["--cluster"], "Start it with srun"), (["--tokens", "4"], "only for --cluster")]
)
def test_misuse_is_explained(flags, message, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tokenyard", "doctor", *flags])
    with pytest.raises(SystemExit, match=message):
        cli.main()
