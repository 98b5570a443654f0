import json

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

from nightloop.errors import InputError
from nightloop.orchestrator.commands.importing import source
from tests.fake_search import in_process, search
from tests.support import history_of, make_project
from tests.tasks.command.helpers import contents

SPACE = {
    "lr": {"low": 1e-4, "high": 1.0, "log": True},
    "optimizer": ["adam", "sgd"],
    "depth": {"low": 1, "high": 8, "when": {"optimizer": "sgd"}},
}
TWO_TRIALS = [({"lr": 0.01, "optimizer": "adam"}, 0.5), ({"lr": 0.125, "optimizer": "sgd", "depth": 3}, 1.25)]


def project_in(folder, **changes):
    return make_project(folder, "print(lr)", committed=False, space=SPACE, task={"deterministic": True}, **changes)


@pytest.fixture
def project(tmp_path):
    return project_in(tmp_path / "project")


def imported(folder):
    return [(trial.params, trial.score) for trial in history_of(folder).imported]


def objective(trial):
    lr = trial.suggest_float("lr", 1e-4, 10, log=True)
    if trial.suggest_categorical("optimizer", ["adam", "sgd"]) == "sgd":
        trial.suggest_int("depth", 1, 8)
    trial.set_user_attr("latency", trial.number)
    if trial.number == 1:
        raise ZeroDivisionError
    if trial.number == 2:
        trial.report(-99, step=1)
        raise optuna.TrialPruned
    return lr


def study_in(storage, **options):
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler(0), **options)
    study.enqueue_trial({"lr": 5.0})
    study.enqueue_trial({"lr": 0.5})
    study.optimize(objective, n_trials=10, catch=[ZeroDivisionError])
    study.ask()
    return study


@pytest.mark.parametrize("is_journal", [False, True])
def test_a_study_comes_in_once_from_its_storage_or_its_table(tmp_path, project, cli, is_journal):
    path = tmp_path / "theirs" / "my study"
    path.parent.mkdir()
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(path))) if is_journal else f"sqlite:///{path}"
    study = study_in(storage)
    optuna.create_study(storage=storage).optimize(lambda trial: trial.suggest_float("unrelated", 0, 1), n_trials=1)
    before = contents(path.parent)
    done = json.loads(cli(project, "import", path, "--json"))
    assert contents(path.parent) == before

    usable = [trial for trial in study.trials if trial.state.name in ("COMPLETE", "FAIL") and trial.params["lr"] <= 1]
    assert imported(project) == [(trial.params, trial.value) for trial in usable]
    assert [trial.metrics for trial in history_of(project).imported] == [{"latency": trial.number} for trial in usable]
    assert done["left_out"] == {"pruned": 1, "unfinished": 1, "with lr outside the space": 9 - len(usable)}
    assert done["failed"] == 1

    study.trials_dataframe().to_csv(tmp_path / "trials.csv")
    for again in (path, tmp_path / "trials.csv"):
        done = json.loads(cli(project, "import", again, "--json"))
        assert (done["imported"], done["known"]) == (0, len(usable))


def test_a_study_in_doubt_is_refused_until_the_user_says(tmp_path, project, cli):
    url = f"sqlite:///{tmp_path / 'optuna.db'}"
    opposite = study_in(url, study_name="opposite", direction="maximize")
    both = optuna.create_study(storage=url, study_name="both", directions=["maximize", "minimize"])
    both.optimize(lambda trial: (trial.suggest_float("lr", 0.5, 0.5), 7), n_trials=1)
    for words, message in [
        ([], "several studies: opposite, both"),
        (["--study", "other"], "no study other"),
        (["--study", "opposite"], "maximized its score, and this search has the other direction"),
        (["--study", "both"], "Name the score with --metric"),
    ]:
        with pytest.raises(InputError, match=message):
            cli(project, "import", url, *words)
    assert "as at the start: optimizer adam" in cli(project, "import", url, "--study", "both", "--metric", "values_1")
    assert imported(project) == [({"lr": 0.5, "optimizer": "adam"}, 7)]
    cli(project, "import", url, "--study", "opposite", "--negate")
    assert -opposite.trials[4].value in dict.fromkeys(score for _, score in imported(project))


TABLES = {
    "typed": "lr, optimizer, depth, loss\n0.01, adam, , 0.5\n0.125, sgd, 3, 1.25",
    "spreadsheet": "\ufeffMy runs;;;\r\n\r\nLR;Optimizer;Depth;Loss\r\n1E-2;Adam;;0,5\r\n;;;\r\n0,125;SGD;3,0;1,25\r\n",
    "W&B": '"Name","State","lr","optimizer","depth","loss"\n"a","finished","0.01","adam","5","0.5"\n'
    '"b","crashed","0.3","adam","","0.1"\n"c","finished","0.125","sgd","3","1.25"\n',
    "W&B's API": ",summary,config,name\n0,\"{'loss': 0.5, 'acc': nan}\",\"{'lr': 0.01, 'optimizer': 'adam'}\",a\n"
    "1,{'loss': 1.25},\"{'lr': 0.125, 'optimizer': 'sgd', 'depth': 3}\",b\n",
    "MLflow": "run_id,status,metrics.loss,params.depth,params.lr,params.optimizer\n"
    "a,FINISHED,0.5,None,0.01,adam\nb,RUNNING,0.1,,0.3,adam\nc,FINISHED,1.25,3,0.125,sgd\n",
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_is_read_as_it_was_exported_or_typed(project, cli, form):
    (project / "runs.csv").write_bytes(TABLES[form].encode())
    cli(project, "import", "runs.csv")
    assert json.dumps(imported(project)) == json.dumps(TWO_TRIALS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate,loss\n0.1,2\n", "none of the parameters in `space`. It has rate, loss"),
        ("lr,optimizer,error\n0.1,adam,2\n", "has no loss"),
        ("lr;loss\n0.1;1,234\n", "'1,234' for loss, which is no plain number"),
        ("lr,loss\n7,1\n", "1 with lr outside the space"),
        ("lr,loss\n", "has no trials"),
        ("", "has no trials"),
        ("lr,loss\n0.1\n", "runs.csv:2 has 1 cells"),
        ("l\0r\0", "neither a database nor UTF-8 text"),
        ("SQLite format 3\0 and then nonsense", "Cannot read"),
        ('{"op_code": 99}\n', "Optuna cannot read"),
        ("lr,loss\n" + "0.1,1\n" * 4, "has over 3 trials"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_adds_nothing(project, cli, monkeypatch, text, message):
    monkeypatch.setattr(source, "MOST_TRIALS", 3)
    (project / "runs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        cli(project, "import", "runs.csv")
    assert imported(project) == []


def test_other_names_can_be_given(project, cli):
    (project / "runs.csv").write_text("rate,error\n0.01,0.5\n")
    cli(project, "import", "runs.csv", "--param", "lr=rate", "--metric", "error")
    assert imported(project) == TWO_TRIALS[:1]


def test_another_search_guides_but_wins_nothing(tmp_path, project, cli):
    other = project_in(tmp_path / "other", search={"strategy": "random"})
    (other / "train.py").write_text("print(lr - 100)")
    theirs = search(other, 6, in_process).history
    cli(project, "import", other)
    assert imported(project) == [
        (theirs.candidates[trial.candidate].params, trial.score) for trial in theirs.trials.values()
    ]
    (tmp_path / "board.csv").write_text(cli(other, "leaderboard", "--csv"))
    assert json.loads(cli(project, "import", tmp_path / "board.csv", "--json"))["imported"] == 0

    assert len(search(project, 3, in_process).history.trials) == 3
    assert all(row["score"] > 0 for row in json.loads(cli(project, "leaderboard", "--json")))
    with pytest.raises(InputError, match="this very search"):
        cli(project, "import", ".")
