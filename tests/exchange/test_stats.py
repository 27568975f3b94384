"""The counters are exact, and `tokenyard report` draws them."""

import json
import sys
import time

import pytest
import torch

import tokenyard as ty
from support.plain import exact_batch, round_trip
from support.ranks import on_exchanges, on_threads
from tokenyard import cli

SHAPE = {"num_experts": 6, "top_k": 3, "hidden": 256}


@pytest.mark.parametrize(("tokens", "invariant"), [(9, False), (700, False), (9, True)])
def test_rows_and_bytes_are_counted_exactly(tokens, invariant, device):
    batches = [exact_batch(count, 6, 3, 256, device) for count in (tokens, 0, 5)]

    def body(ex):
        got, _ = round_trip(ex, batches[ex.rank])
        ex.dispatch(batches[ex.rank].x, route=got.route, format="fp8")
        return ex.stats(), ex.stats(reset=True), ex.stats()

    ids = [batch.ids.cpu() for batch in batches]
    for rank, (stats, again, fresh) in enumerate(
        on_exchanges(3, device, body, max_tokens=tokens, invariant=invariant, **SHAPE)
    ):
        slots = [(part // 2 == rank) & (peer != rank) for peer, part in enumerate(ids)]
        assert stats.rows == [
            int((torch.cat(ids) == expert).sum()) * (expert // 2 == rank) for expert in range(6)
        ]
        assert stats.bytes_read == [int(here.any(1).sum()) * (512 + 256 + 8) for here in slots]
        assert stats.bytes_written == [
            int((here if invariant else here.any(1)).sum()) * 512 for here in slots
        ]
        assert again == stats
        assert fresh == ty.Stats(rank, [0] * 6, [0] * 3, [0] * 3, [0] * 3)


@pytest.mark.one_host
@pytest.mark.parametrize("in_flight", [1, 2])
def test_time_is_counted_for_the_peer_that_was_late(in_flight, device):
    batch = exact_batch(4, 6, 3, 256, device)

    def body(ex):
        time.sleep(0.4 * (ex.rank == 1))
        round_trip(ex, batch)
        return ex.stats().seconds_waited

    for rank, waited in enumerate(on_exchanges(3, device, body, max_tokens=4, in_flight=in_flight, **SHAPE)):
        assert [0.2 < seconds < 2 for seconds in waited] == [False, rank != 1, False]


@pytest.mark.one_host
def test_counts_outlast_a_rebalance_a_failure_and_exclude(device):
    batch = exact_batch(4, 6, 3, 256, device, unused=0)

    def body(member):
        with ty.Exchange(member, device=device, max_tokens=4, timeout=0.5, **SHAPE) as ex:
            ex.dispatch(*batch)
            ex.rebalance([[3, 4, 5], [0, 1, 2]])
            ex.dispatch(*batch)
            if ex.rank == 1:
                return None
            with pytest.raises(ty.PeerTimeout):
                ex.dispatch(*batch), ex.check()
            stopped = ex.stats()
            ex.exclude([1])
            ex.dispatch(*batch)
            return stopped, ex.stats()

    (stopped, last), _ = on_threads(2, device, body)
    once = batch.ids.flatten().bincount(minlength=6).cpu()
    assert stopped.rows == (2 * once).tolist()
    assert last.rows == (once * torch.tensor([2, 2, 2, 3, 3, 3])).tolist()
    assert last.seconds_waited == stopped.seconds_waited
    assert stopped.seconds_waited[1] > 0.4


def test_counters_can_be_turned_off(device):
    batch = exact_batch(4, 6, 3, 256, device)
    found = on_exchanges(
        2, device, lambda ex: (round_trip(ex, batch), ex.stats())[1], max_tokens=4, counters=False, **SHAPE
    )
    assert found == [ty.Stats(rank, [0] * 6, [0] * 2, [0] * 2, [0] * 2) for rank in range(2)]


# As version 1 wrote it.
SAVED = """{"format": "tokenyard-stats", "version": 1, "rank": 0, "rows": [30, 10, 0, 0],
"bytes_read": [0, 512, 0], "bytes_written": [0, 1024, 0], "seconds_waited": [0.0, 0.25, 1.5]}"""


def report(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["tokenyard", "report", *map(str, arguments)])
    with pytest.raises(SystemExit) as caught:
        cli.main()
    return caught.value.code


def test_report_draws_saved_stats_even_with_a_rank_missing(tmp_path, monkeypatch, capsys):
    (tmp_path / "0.json").write_text(SAVED)
    assert ty.Stats.load(tmp_path / "0.json") == ty.Stats(
        0, [30, 10, 0, 0], [0, 512, 0], [0, 1024, 0], [0, 0.25, 1.5]
    )
    ty.Stats(1, [0, 0, 8, 2], [9, 0, 9], [9, 0, 9], [0.5, 0, 1.0]).save(tmp_path / "1.json")
    assert report(monkeypatch, *sorted(tmp_path.iterdir()), "--output", tmp_path / "new" / "report.png") == 0
    assert (tmp_path / "new" / "report.png").read_bytes().startswith(b"\x89PNG")
    assert capsys.readouterr().out.splitlines()[:4] == [
        "The busiest expert is 0, with 2.40 times the mean load.",
        "The busiest rank is 0, with 1.60 times the mean load.",
        "The others waited longest for rank 2: 2.5 s between them.",
        "There is no file for 1 of the 3 ranks, starting with rank 2.",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "its format is not"),
        ({"version": 2}, "its version is 2"),
        ({"rank": 3}, "rank is 3"),
        ({"rows": [1, "2"]}, "rows must be a list of numbers"),
        ({"rows": [1, 2]}, "has 2 experts and 3 ranks"),
        ({"seconds_waited": [0, 0, float("nan")]}, "seconds_waited must be"),
        ({"bytes_written": [0]}, "bytes_written has 1 entries"),
        (None, "does not hold saved stats"),
    ],
)
def test_report_names_a_bad_file_and_writes_nothing(change, message, tmp_path, monkeypatch):
    good, bad, picture = (tmp_path / name for name in ("good.json", "bad.json", "report.png"))
    good.write_text(SAVED)
    bad.write_text(json.dumps(json.loads(SAVED) | change) if change else SAVED[:50])
    error = report(monkeypatch, good, bad, "--output", picture)
    assert message in error
    assert str(bad) in error
    assert not picture.exists()
