"""A build compiles for the machine's own GPUs, and says how long it will take."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "cmake/architectures.cmake"
ALL = "sm_80, sm_89, sm_90a, sm_100, sm_120"


def configure(folder, asked, nvidia_smi=None, cores=2):
    if nvidia_smi:
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
        (folder / "nvidia-smi").chmod(0o755)
    command = [shutil.which("cmake"), f"-DTOKENYARD_ARCHITECTURES={asked}", "-P", SCRIPT]
    environment = {"PATH": folder, "CMAKE_BUILD_PARALLEL_LEVEL": str(cores)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


@pytest.mark.parametrize(
    ("asked", "nvidia_smi", "chosen"),
    [
        ("native", r"printf '9.0\n9.0\n'", "sm_90a"),
        ("native", r"printf '8.6\n7.5\n8.9\n'", "sm_80, sm_89"),
        ("native", r"printf '10.3\n12.1\n11.0\n'", "sm_100, sm_120, sm_110"),
        ("native", "echo 7.5", ALL),
        ("native", "echo '[N/A]'", ALL),
        ("native", "echo 'NVML library version: 580.1'; exit 18", ALL),
        ("native", None, ALL),
        ("all", "echo 9.0", ALL),
        ("80;100", "echo 9.0", "sm_80, sm_100"),
    ],
)
def test_build_compiles_for_the_gpus_at_hand_unless_told_otherwise(asked, nvidia_smi, chosen, tmp_path):
    assert f"compiling for {chosen} (" in configure(tmp_path, asked, nvidia_smi)


def test_expected_time_follows_the_gpus_and_the_cores(tmp_path):
    def minutes(asked, cores):
        return int(re.search(r"about (\d+) min", configure(tmp_path, asked, cores=cores))[1])

    assert minutes("all", 2) > minutes("90a", 2) > minutes("80", 2) > minutes("80", 64) == 1


def test_bad_architecture_is_named(tmp_path):
    assert "TOKENYARD_ARCHITECTURES is '9.0'" in configure(tmp_path, "9.0")
