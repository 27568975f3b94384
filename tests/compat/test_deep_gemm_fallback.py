"""If the real DeepGEMM is installed, it has the names that the stand-in lacks, and the newer GPUs."""

import importlib
import sys

import deep_gemm
import pytest
import torch
from deep_gemm import _handover, _real, _settings


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only folder in which a real DeepGEMM can be found."""
    monkeypatch.setattr(sys, "path", [f"{deep_gemm.__path__[0]}/..", str(tmp_path)])
    monkeypatch.setattr(_real, "_loaded", None)
    monkeypatch.setattr(_real, "_settings", {})
    monkeypatch.setattr(_settings, "_current", _settings._Settings())
    monkeypatch.setattr(_handover, "_libraries", {-1: None})
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if "deep_gemm" in name or name.startswith("vllm"):
            del sys.modules[name]
    vars(deep_gemm).pop("mega", None)


def test_absent_name_says_why(site):
    with pytest.raises(AttributeError, match=r"fp8_mqa_logits is not part of .* not installed"):
        _ = deep_gemm.fp8_mqa_logits
    with pytest.raises(ImportError, match="not installed"):
        from deep_gemm import fp8_einsum  # noqa: F401
    (site / "deep_gemm").mkdir()
    (site / "deep_gemm/__init__.py").write_text("raise OSError('no driver')")
    importlib.invalidate_caches()
    with pytest.raises(AttributeError, match=r"failed to import.*no driver"):
        _ = deep_gemm.fp8_mqa_logits


@pytest.mark.parametrize("place", ["deep_gemm", "vllm/third_party/deep_gemm"])
def test_other_names_and_settings_reach_the_real_library(site, place):
    (site / place).mkdir(parents=True)
    (site / place / "mega.py").write_text("SymmBuffer = 'theirs'")
    (site / place / "__init__.py").write_text(
        "from . import mega\nseen = []\nset_num_sms = seen.append\nbf16_gemm_nt = 0"
    )
    if place.startswith("vllm"):
        importlib.import_module("vllm")
    deep_gemm.set_num_sms(1)
    assert deep_gemm.seen == [1]
    deep_gemm.set_num_sms(2)
    assert (deep_gemm.seen, deep_gemm.get_num_sms()) == ([1, 2], 2)
    assert importlib.import_module("deep_gemm.mega") is deep_gemm.real_deep_gemm().mega
    assert callable(deep_gemm.bf16_gemm_nt)
    with pytest.raises(AttributeError, match="neither"):
        _ = deep_gemm.utils.math.nothing


REAL = """
def __getattr__(name):
    if name in ("bf16_gemm_tt", "fp8_m_grouped_gemm_nt_masked"):
        raise AttributeError(name)
    return lambda *args, **options: (name, options)
"""


@pytest.fixture
def pretend(site, monkeypatch, device):
    """Installs a DeepGEMM, and has `device` pass for a GPU of some compute capability."""

    def pretend(capability, source=REAL):
        if source:
            (site / "deep_gemm").mkdir()
            (site / "deep_gemm/__init__.py").write_text(source)
            importlib.invalidate_caches()
        monkeypatch.setattr(_handover, "_generation", lambda gpu: capability[0])
        if device == "cpu":
            monkeypatch.setattr(_handover, "_gpu_of", lambda values: 0)

    return pretend


def multiplies_itself(gemm, device):
    ones, d = (torch.full((16, 16), value, dtype=torch.bfloat16, device=device) for value in (1, 0))
    gemm(a=ones, b=ones, d=d)
    return bool((d == 16).all())


@pytest.mark.parametrize("capability", [(10, 0), (12, 0)])
def test_real_library_keeps_every_call_on_newer_gpus(pretend, capability, device):
    from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor

    x = torch.ones(4, 4, device=device)
    pretend(capability)
    settings = {name for name in vars(deep_gemm) if name.startswith(("set_", "use_"))}
    own = {"real_deep_gemm", "align", "ceil_div", "get_tma_aligned_size", "bf16_gemm_tt", *settings}
    calls = {name: call for name, call in vars(deep_gemm).items() if callable(call) and name[0] != "_"}
    assert len(calls.keys() - own) > 40
    for name in calls.keys() - own:
        theirs = "m_grouped_fp8_gemm_nt_masked" if name == "fp8_m_grouped_gemm_nt_masked" else name
        assert calls[name]((x, x), alpha=2) == (theirs, {"alpha": 2})
    assert get_mn_major_tma_aligned_tensor(sf=x)[0] == "get_mn_major_tma_aligned_tensor"
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(expected_m=3)[1] == {"expected_m": 3}
    assert multiplies_itself(deep_gemm.bf16_gemm_tt, device)
    if device == "cuda":
        assert multiplies_itself(deep_gemm.bf16_gemm_nt, "cpu")


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_other_gpus_do_not_import_the_real_library(pretend, capability, device):
    pretend(capability)
    assert multiplies_itself(deep_gemm.bf16_gemm_nt, device)
    assert _real._loaded is None


@pytest.mark.parametrize("source", [None, "raise OSError('no driver')"])
def test_newer_gpus_work_without_the_real_library(pretend, source, device, caplog):
    pretend((10, 0), source)
    assert multiplies_itself(deep_gemm.bf16_gemm_nt, device)
    assert multiplies_itself(deep_gemm.bf16_gemm_nt, device)
    assert caplog.text.count("no driver") == bool(source)
