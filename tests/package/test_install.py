"""What the package needs of the machine that it runs on."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from tokenyard import _C


def test_native_module_links_neither_pytorch_nor_a_driver():
    """So one build serves every PyTorch version, and imports where there is no GPU."""
    linked = subprocess.run(["ldd", _C.__file__], capture_output=True, text=True, check=True).stdout
    names = [line.split()[0] for line in linked.splitlines()]
    assert "libc.so.6" in names
    assert not [name for name in names if name.startswith(("libtorch", "libc10", "libcuda", "libnccl"))]


def test_c_interface_has_the_packages_version():
    header = (Path(__file__).parents[2] / "include/tokenyard.h").read_text()
    assert ".".join(re.findall(r"#define TY_VERSION_\w+ (\d+)", header)) == metadata.version("tokenyard")


def test_stand_ins_can_be_imported_only_with_their_path():
    def python(*arguments, **variables):
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=True
        ).stdout

    folder = python("-m", "tokenyard", "compat-path").strip()
    find = "import importlib.util as u; print(*(u.find_spec(name) for name in ('deep_ep', 'deep_gemm')), sep='\\n')"
    assert [folder in line for line in python("-c", find).splitlines()] == [False, False]
    assert [folder in line for line in python("-c", find, PYTHONPATH=folder).splitlines()] == [True, True]
