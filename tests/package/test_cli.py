import subprocess
import sys

import pytest

from tokenyard import _reference, demo
from tokenyard.bench.results import print_table


def tokenyard(*args):
    return subprocess.run(
        [sys.executable, "-m", "tokenyard", *args], capture_output=True, text=True, check=False
    )


def test_demo_checks_the_layer_and_prints_what_it_measured(device):
    result = tokenyard(
        "demo", "--model", "Kimi-K3", "--inner", "8", "--ranks", "16", "--tokens", "5", "--device", device
    )
    assert result.returncode == 0, result.stderr
    for line in (
        "896 experts, top-16, hidden 3584",
        "16 ranks",
        "dispatch",
        "Bytes moved between ranks",
        ": OK",
    ):
        assert line in result.stdout
    assert "Making experts" in result.stderr
    assert "%|" not in result.stderr


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    right = _reference.moe
    monkeypatch.setattr(_reference, "moe", lambda *args, **kwargs: 1.05 * right(*args, **kwargs))
    assert not demo.run("olmoe", 2, 3, "cpu", 8)
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--model", "gpt-2"], "qwen3-30b"),
        (["--tokens", "0"], "at least 1"),
        (["--ranks", "1025"], "the limit is 1024"),
        (["--tokens", "1000000000"], "fewer --tokens"),
    ],
)
def test_demo_explains_bad_flags(args, message):
    result = tokenyard("demo", "--device", "cpu", *args)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_benchmark_table_aligns_every_column_and_adds_the_speedup(capsys):
    print_table("Times", [{"section": "a", "us": 12345.6}, {"us": 2.5, "peer_us": 5.0}])
    lines = ["", "Times", "   us  peer_us  speedup", "12346                  ", "  2.5        5        2"]
    assert capsys.readouterr().out.splitlines() == lines
