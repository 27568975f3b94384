"""A rank reads and holds only its share while it loads, and shows its progress on a terminal."""

import io
import sys

import pytest

from support.load_costs import costs, write_checkpoint
from support.stored_checkpoints import ROOT
from tokenyard.integrations.transformers import from_pretrained


@pytest.mark.parametrize(("layout", "experts"), [("bfloat16", 40), ("stacked", 40), ("int4", 120)])
def test_rank_reads_its_share_and_holds_at_most_one_file_more(layout, experts, tmp_path):
    write_checkpoint(tmp_path, layout, experts, hidden=1024, inner=256, file_bytes=16 * 10**6)
    largest, found = max(file.stat().st_size for file in tmp_path.iterdir()), costs(tmp_path)
    assert 0.9 * found.share < found.peak < found.share + largest
    assert largest < found.share
    assert found.read < 1.05 * found.share


def test_ten_times_the_experts_take_at_most_ten_times_the_calls(tmp_path):
    """tests/integrations/checkpoints/scaling.py measures the time."""
    for experts in (20, 200):
        write_checkpoint(tmp_path / str(experts), "int4", experts, hidden=32, inner=32, file_bytes=10**5)
    few, many = (costs(tmp_path / str(experts), count_calls=True).calls for experts in (20, 200))
    assert few < many <= 10 * few


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_shown_only_on_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: is_terminal
    from_pretrained(ROOT / "gptq", None, max_tokens=1)
    assert ("Loading experts: 100%" in stream.getvalue()) == is_terminal
