import contextlib
import gc
import os

# Before CUDA starts: ranks that are threads need a hardware queue each to run side by side.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
# So that ranks that share the GPU make their small calls as those with a GPU each do.
os.environ.setdefault("TOKENYARD_HOLD_SMS", "1")
# Ranks outnumber the cores, so idle OpenMP threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# So that the process from which ranks are forked can look for a GPU without starting CUDA.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import pytest
import torch
from hypothesis import HealthCheck, settings

import tokenyard as ty
from support import ranks
from tokenyard import _C

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=6 if ranks.spread_groups else 30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=("cpu", "cuda"), help="test only this back end (default: all that can run)"
    )
    parser.addoption("--soak-rounds", type=int, default=1000, help="rounds of the soak test")
    parser.addoption("--trials", type=int, default=24, help="ranks to lose in the failure trials")


class FailuresAtOnce:
    """A deadlocked kernel's timeout ends the process, so pytest's closing report may never come."""

    def __init__(self, config):
        self.config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if report.failed and terminal:
            terminal.write_sep("_", report.nodeid)
            terminal.write_line("\n".join((report.longreprtext, report.capstdout, report.capstderr)))


def pytest_configure(config):
    if config.getoption("--timeout-method") == "thread" and not hasattr(config, "workerinput"):
        config.pluginmanager.register(FailuresAtOnce(config))
    config.addinivalue_line("markers", "gpu: needs CUDA graphs or streams")
    config.addinivalue_line("markers", "portable_too: on a GPU, runs again with the portable kernels")
    config.addinivalue_line("markers", "alone: on a GPU, cannot run beside other tests")
    config.addinivalue_line("markers", "portable: that second run")
    config.addinivalue_line("markers", "one_host: left out when test_hosts.py spreads the ranks over hosts")
    config.addinivalue_line(
        "markers", "memcheck: small enough, and free enough of deadlines, for compute-sanitizer"
    )


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker
        devices = ["cuda"] if marker("gpu") else ["cpu", "cuda"]
        if marker("portable_too"):
            devices.append(pytest.param("cuda", id="portable", marks=pytest.mark.portable))
        metafunc.parametrize("device", devices)


def device_of(item):
    return (getattr(item, "callspec", None) and item.callspec.params.get("device")) or "cpu"


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("--device")
    problem = _C.why_unsupported(0) if torch.cuda.is_available() else "PyTorch sees no GPU"
    if chosen == "cuda" and problem:
        raise pytest.UsageError(f"--device cuda: {problem}")
    wanted = {chosen} if chosen else {"cpu"} if problem else {"cpu", "cuda"}

    config.hook.pytest_deselected(items=[item for item in items if device_of(item) not in wanted])
    items[:] = [item for item in items if device_of(item) in wanted]
    # So that collecting garbage is quick.
    gc.freeze()


@pytest.fixture(autouse=True)
def _portable(request, monkeypatch):
    if request.node.get_closest_marker("portable"):
        monkeypatch.setenv("TOKENYARD_PORTABLE", "1")


@pytest.fixture(autouse=True)
def _collect(request):
    """Freeing a graph or its exchange waits for the device, so it must not happen on a later test's rank."""
    yield
    if device_of(request.node) == "cuda":
        gc.collect()


@pytest.fixture(params=["nccl", "nvshmem"])
def each_link(request, monkeypatch):
    """CPU ranks on several hosts follow the protocol of the link that is chosen, over their group."""
    monkeypatch.setenv("TOKENYARD_LINK", request.param)


@pytest.fixture
def no_earlier_errors():
    """For tests that call `ty.check()`, which would also raise what other tests' bad calls left."""
    with contextlib.suppress(RuntimeError, ValueError):
        ty.check()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
