"""A benchmark that writes a ledger in SQL still fits the ledger's format."""

import re

from benchmarks import hook


def test_the_hooks_benchmark_gets_a_round_from_every_stop(monkeypatch, capsys):
    monkeypatch.setattr(hook, "TRIALS", 10)
    monkeypatch.setattr(hook, "SUBMISSIONS", 3)
    monkeypatch.setattr(hook, "REPEATS", 2)
    hook.main()  # it asserts each of the hook's answers
    assert re.fullmatch(r"\d+ ms against \d+ ms: [\d.]+ times\n", capsys.readouterr().out)
