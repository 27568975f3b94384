"""What the stand-in for DeepGEMM lacks comes from the real library, if that is installed."""

import importlib
import sys

import deep_gemm
import pytest
from deep_gemm import _real, _settings


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only folder in which a real DeepGEMM can be found."""
    monkeypatch.setattr(sys, "path", [f"{deep_gemm.__path__[0]}/..", str(tmp_path)])
    monkeypatch.setattr(_real, "_loaded", None)
    monkeypatch.setattr(_real, "_settings", {})
    monkeypatch.setattr(_settings, "_current", _settings._Settings())
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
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
