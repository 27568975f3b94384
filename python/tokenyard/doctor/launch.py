"""Finds this process's rank, under torchrun or Slurm."""

import os
import subprocess

_PORT = "29500"


def _take_from_slurm() -> None:
    os.environ.update(
        RANK=os.environ["SLURM_PROCID"],
        WORLD_SIZE=os.environ["SLURM_STEP_NUM_TASKS"],
        LOCAL_RANK=os.environ["SLURM_LOCALID"],
    )
    os.environ.setdefault("MASTER_PORT", _PORT)
    if "MASTER_ADDR" in os.environ:
        return
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    try:
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    except (OSError, subprocess.CalledProcessError) as error:
        raise RuntimeError(
            f"scontrol did not name rank 0's machine ({error}). Set MASTER_ADDR to it."
        ) from error


def is_launched() -> bool:
    """Whether this is one of a job's processes. If so, torchrun's variables are set when this returns."""
    if "RANK" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        _take_from_slurm()
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ
