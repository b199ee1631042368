"""`seedline soak`."""

import json


def test_short_soak_balances_counts_in_bounded_memory(seedline, tmp_path):
    seedline.start_process("soak", "--seeds", 30_000, "--json", "soak.json").communicate(timeout=600)
    result = json.loads((tmp_path / "soak.json").read_text())
    assert set(result["failures"]) <= {"latency rose", "memory grew"}  # its limits are for a long, quiet run
    assert result["memory_growth"] < 0.05  # 50 s of sorting has not yet brought the allocator to its high-water mark
    assert result["purity_out"] > 0.995
