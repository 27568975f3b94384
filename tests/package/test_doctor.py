"""`tokenyard doctor` says what was chosen and why, and what to do about each failure."""

import contextlib
import io
import os

import pytest
import torch
import torch.distributed as dist

import tokenyard as ty
from support.ranks import free_port, on_processes, torchrun
from tokenyard import _C, doctor


def test_doctor_alone_checks_a_round_trip(device, capsys):
    assert doctor.run(device, 20)
    said = capsys.readouterr().out
    for line in ("One host", "share a kernel", "Every row is exact", "GB/s", "No problem found"):
        assert line in said
    assert ("the CPU back end" if device == "cpu" else "GEMMs") in said


def test_doctor_names_the_gemm_kernel_of_each_format(device, capsys):
    assert doctor.run(device, 20)
    section = capsys.readouterr().out.split("GEMM kernels, by the weights' format\n")[1].split("\n\n")[0]
    for format in ("bfloat16", "fp8_block", "fp8_row", "mxfp4", "nvfp4", "int4_g32"):
        assert format in section
    hopper = device == "cuda" and torch.cuda.get_device_capability()[0] == 9
    assert (
        f"mxfp8: {'cpu' if device == 'cpu' else 'hopper_8bit' if hopper else 'portable'}, because" in section
    )


@pytest.mark.gpu
def test_doctor_says_when_the_portable_kernels_take_over(device, capsys, monkeypatch):
    monkeypatch.setenv("TOKENYARD_PORTABLE", "1")
    assert doctor.run(device, 20)
    assert "the portable GEMMs and the exchange without TMA, because" in capsys.readouterr().out


def test_doctor_runs_under_torchrun():
    said = torchrun(2, "-m", "tokenyard", "doctor", "--device", "cpu")
    assert said.count("ranks 0-1: host 0") == said.count("No problem found") == 1


def launched(group, port, variables, dies=None):
    """Runs the doctor as a launcher would, with each rank's own variables."""
    rank, size = group.rank(), group.size()
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ.update(variables[rank])
    if rank == dies:
        ty.Exchange.combine = lambda *args: os._exit(1)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        return doctor.run("cpu", 20 if dies is None else 3), said.getvalue()


def test_doctor_shows_who_maps_whom():
    results = on_processes(4, launched, free_port(), [{"TOKENYARD_HOST_ID": host} for host in "aaba"])
    assert [passed for passed, _ in results] == [True] * 4
    for line in (
        "ranks 0-1, 3: host 0",
        "rank 2: host 1",
        "2 hosts, because TOKENYARD_HOST_ID",
        "row is exact",
    ):
        assert line in results[0][1]


def test_doctor_names_a_setting_that_ranks_disagree_on():
    results = on_processes(2, launched, free_port(), [{}, {"TOKENYARD_LINK": "nvshmem"}])
    assert [passed for passed, _ in results] == [False] * 2
    assert "link is 'nccl' on rank 0 and 'nvshmem' on rank 1" in results[0][1]
    assert "What to do: Correct that, and give every rank the same" in results[0][1]


def test_doctor_names_a_rank_that_dies():
    for passed, said in on_processes(3, launched, free_port(), [{}] * 3, 1, doomed=[1]):
        assert not passed
        assert "gave up on rank 1 in" in said
        assert "What to do: Look at the output of the ranks that it names" in said


def test_doctor_gives_up_on_a_rank_that_never_starts(capsys, monkeypatch):
    for name, value in {
        "RANK": "0",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }.items():
        monkeypatch.setenv(name, value)
    assert not doctor.run("cpu", 0.5)
    assert "What to do: Check that every rank has started" in capsys.readouterr().out


def spoil(rows):
    rows[[0, 1]] = rows[[1, 0]]


@pytest.mark.parametrize(
    ("owner", "call", "message"),
    [
        (ty, "moe", "The layer on one rank gave wrong results"),
        (ty.Exchange, "dispatch", "Dispatch gave wrong rows"),
        (ty.Exchange, "combine", "Combine gave wrong rows"),
    ],
)
def test_doctor_notices_two_swapped_rows(owner, call, message, capsys, monkeypatch):
    right = getattr(owner, call)

    def wrong(*args):
        result = right(*args)
        spoil(result.rows if call == "dispatch" else result)
        return result

    monkeypatch.setattr(owner, call, wrong)
    assert not doctor.run("cpu", 20)
    assert message in capsys.readouterr().out


def test_doctor_explains_a_missing_gpu(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert doctor.run("auto", 20)
    assert "the CPU, because PyTorch sees no GPU" in capsys.readouterr().out
    assert not doctor.run("cuda", 20)
    assert "PyTorch sees no GPU.\n    What to do: " in capsys.readouterr().out


def test_doctor_fails_on_a_gpu_that_cannot_be_used(capsys, monkeypatch):
    class Old:
        name, major, minor = "Tesla T4", 7, 5

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Old)
    monkeypatch.setattr(_C, "why_unsupported", lambda gpu: "it is too old")
    assert not doctor.run("auto", 20)
    said = capsys.readouterr().out
    assert "Tesla T4, compute capability 7.5" in said
    assert "cannot use cuda:0: it is too old" in said
