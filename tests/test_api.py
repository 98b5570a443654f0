import json

import pytest

from nightloop import api
from tests.fake_search import search
from tests.support import MLP, make_workspace, stack


def test_a_notebook_reads_a_search_and_submits_to_it(tmp_path, cli):
    night = api.open_search(make_workspace(tmp_path, search={"strategy": "none"}))
    assert night.trials() == night.leaderboard() == []
    history = search(tmp_path).history
    assert night.trials() == list(history.trials.values())
    assert night.candidate().id == night.leaderboard(top=1)[0].candidate == night.verdicts()[0].challenger
    assert night.curve(1)[-1] == api.Point(100, 1.0, 4.0)

    setting = stack({"type": "mamba"}, MLP | {"gated": True})
    queued = night.submit(setting, note="--gates")
    assert (queued.verdict, queued.repeat) == (None, False)
    search(tmp_path)
    assert (night.candidate().id, night.candidate().edit) == (queued.candidate, "--gates")
    (tmp_path / "same.json").write_text(json.dumps(setting))
    assert night.submit(tmp_path / "same.json", wait=True).verdict is api.Ruling.TIE

    for wrong, words in [
        (lambda: night.submit(setting | {"d_modle": 3}), "Did you mean d_model"),
        (lambda: night.curve(999), "no finished trial 999"),
        (lambda: api.open_search(tmp_path / "nowhere"), "no folder"),
    ]:
        with pytest.raises(api.InputError, match=words):
            wrong()
