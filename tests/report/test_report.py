"""The report in a real browser, and its figures against the ledger."""

import csv
import io
import json
import math
import random
import re
from statistics import fmean
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright

from nightloop.cli.output import console
from nightloop.errors import InputError
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import load
from nightloop.models.parse import parse
from nightloop.orchestrator.commands import submit as intake
from nightloop.orchestrator.engine.plan import comparison_plan
from nightloop.report import findings
from nightloop.report.linking import linked
from nightloop.rounding import format_estimate
from nightloop.runs.ledger.records import Ruling, State
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design
from nightloop.tasks.registry import read_moves
from nightloop.training.job import Outcome
from tests.fake_search import landscape, search
from tests.report.nights import Night, ladder, with_crashes
from tests.support import MLP, history_of, make_project, make_workspace, nightloop, program, report, stack

pytestmark = pytest.mark.slow

HOSTILE = "=1+1;@x</pre></title><img src=x onerror=alert(1)><script>alert(2)</script> $\\frac{$ {{7*7}} 研究"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def opened(browser):
    """Whatever a page does beyond showing itself is a failure."""
    page, misdeeds = browser.new_page(viewport={"width": 1200, "height": 900}), []
    for event in ("request", "dialog", "pageerror", "console"):
        page.on(event, lambda own: getattr(own, "url", "").startswith(("file:", "data:")) or misdeeds.append(own))

    def open_page(path):
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert misdeeds == []


def bumpy(job):
    return Outcome(State.FAILED, reason=f"diverged: {HOSTILE}") if job.params["train.lr"] > 0.02 else landscape(job)


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """The first promotion is a submission's, whose name and note are hostile."""
    folder = make_workspace(tmp_path_factory.mktemp("night"), goal=HOSTILE, search={"strategy": "none"})
    search(folder, formula=bumpy)
    (path := folder / "<b>=x.json").write_text(json.dumps(stack({"type": "mamba"}, MLP | {"gated": True}, depth=1)))
    intake.submit(Workspace(folder), str(path), HOSTILE)
    intake.leave_note(Workspace(folder), HOSTILE)
    search(folder, formula=bumpy)
    search(make_workspace(folder, goal=HOSTILE, search={"strategy": "random"}), 60, bumpy)
    search(make_workspace(folder, goal=HOSTILE), 90, bumpy)
    return folder


def test_the_page_of_a_night(night, opened, cli):
    cli(night, "report", "--no-test")
    page, history = opened(night / "runs/test/report.html"), history_of(night)
    rows = json.loads(cli(night, "leaderboard", "--json"))
    assert page.locator("#leaderboard td:nth-child(2)").all_inner_texts() == [row["name"] for row in rows[:25]]
    expect(page.locator(".champion")).to_contain_text(format_estimate(rows[0]["score"], rows[0]["interval"]))
    for place in (".goal", "#progress table", "#lineage", "#failures", "#notes"):
        expect(page.locator(place)).to_contain_text(HOSTILE)
    for words in (HOSTILE[:10], "5-gram with cache"):
        expect(page.locator("#progress .laptop svg")).to_contain_text(words)
    assert (page.locator("img, b:text-is('=x')").count(), page.locator("script").count()) == (0, 1)
    expect(page.locator("#failures tr").nth(1)).to_contain_text(
        re.compile(f"^diverged{history.counts[State.FAILED]}the")
    )
    expect(page.locator("#importance tr").first).to_contain_text("train.lr")
    expect(page.locator("#lineage .added").filter(has_text='"gated": true')).to_have_count(1)
    assert page.locator("#costs svg").count() == 2

    page.locator("#json button", has_text="gated").first.click()
    lit = page.locator("#python .lit")
    assert sorted("gated=True" in line or "if gated" in line for line in lit.all_inner_texts()) == [True, True]
    expect(lit.filter(has_text="gated=True")).to_be_in_viewport()
    page.locator("#json button", has_text="lm_head").click()
    expect(lit.first).to_contain_text("head = Head(")
    expect(page.locator("#answer")).to_contain_text(f"{rows[0]['name']} won")
    for row, shown in zip(rows, page.locator("#leaderboard tbody").all(), strict=False):
        parent = history.candidates[row["candidate"]].parent
        if parent:
            expect(shown).to_contain_text(f"from {history.candidates[parent].name} (")

    for width in (700, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert_legible(page, width)
    page.locator("#json button", has_text="gated").first.click()
    expect(lit.filter(has_text="gated=True")).to_be_in_viewport(ratio=0.99)


def assert_legible(page, width):
    """Nothing sticks out of the screen, and the words of every chart that shows are at least 10 pixels tall."""
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    expect(page.locator("#progress svg:visible")).to_have_count(1)
    sizes = page.locator("svg:visible text").evaluate_all(
        "all => all.map(text => parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a)"
    )
    assert min(sizes) >= 10


def read_off(table, row):
    """The two ends of a row's interval, as a reader would take them from the numbers of the table's axis."""
    first, *_, last = table.locator("thead .axis span").all()
    left, right = (box["x"] + box["width"] / 2 for box in (first.bounding_box(), last.bounding_box()))
    low, high = float(first.inner_text()), float(last.inner_text())
    bar = table.locator("tbody").nth(row).locator(".axis i").bounding_box()
    assert bar["width"] >= 10
    return [low + (high - low) * (x - left) / (right - left) for x in (bar["x"], bar["x"] + bar["width"])]


def test_lost_challenges_and_crashes_and_intervals_on_their_axes(tmp_path, opened, cli):
    night = Night(tmp_path).begin(9.0, 9.1, 8.9, 9.0).promote("wide", 1.49, 1.5, 1.51, 1.5, 1.51, 1.49, lr=0.25)
    night.run("deep", 1.55, 1.57, parent="wide", lr=0.75)
    night.rule("deep", Ruling.WORSE, "it was behind by 0.060 ± 0.020 over 2 fresh seeds")
    with_crashes(night).save()
    cli(tmp_path, "report")
    page = opened(tmp_path / "runs/test/report.html")
    for width in (1200, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert read_off(page.locator("#leaderboard table"), 0) == pytest.approx([1.475, 1.525], abs=0.002)
        assert read_off(page.locator("#challenges table"), 0) == pytest.approx([0.04, 0.08], abs=0.002)
    expect(page.locator("#challenges")).to_contain_text("deep is worse than wide")
    causes = page.locator("#failures tr:has(td)")
    expect(causes).to_contain_text([re.compile("^out of memory7"), re.compile(r"^RuntimeError: shape .* size N2")])

    edit = "from wide (+0.060): lr 0.25 -> 0.75"
    expect(page.locator("#leaderboard")).to_contain_text(edit)
    assert edit in cli(tmp_path, "leaderboard")
    assert edit in cli(tmp_path, "show", "deep")
    trials = cli(tmp_path, "trials")
    assert "from wide (+0.050): lr 0.25 -> 0.75" in trials
    assert trials.count("exit status 1: torch.OutOfMemoryError") == 7


def test_a_narrow_terminal_has_each_edit_under_its_row(night, cli, monkeypatch):
    monkeypatch.setattr(console, "width", 80)
    heading, champion, edit, *_ = cli(night, "leaderboard").splitlines()
    assert (heading.split()[-1], champion.split()[-1]) == ("standing", "champion")
    assert re.match(r"    from \S+ \(-0\.\d+\): \S+", edit)


def test_a_comparison_is_shown(tmp_path, opened, cli):
    workspace = Workspace(Night(tmp_path).begin(2.0, 2.1).run("fast", 1.9, lr=0.25).save())
    arms = [(one.name, Design.of(one)) for one in history_of(tmp_path).candidates.values()]
    plan = comparison_plan(workspace, arms, 4, "validation", report=lambda text: None)
    with mock.patch.multiple("tests.fake_search", search_plan=lambda _: plan, Workspace=lambda _: plan.workspace):
        search(tmp_path, formula=lambda job: Outcome(State.DONE, job.params["lr"] * (4 + job.seed % 2 / 10)))
    cli(tmp_path, "report")
    section = opened(tmp_path / "runs/test/report.html").locator("#comparisons")
    expect(section).to_contain_text(re.compile("(fast is better than start|start is worse than fast) by 1.01. ± 0.023"))
    assert sorted(map(abs, read_off(section.locator("table"), 1))) == pytest.approx([0.99, 1.035], abs=0.01)


def test_a_ladders_rungs_are_never_ranked_together(tmp_path, opened, cli):
    cli(ladder(tmp_path, climbers=8).save(), "report")
    page = opened(tmp_path / "runs/test/report.html")
    expect(page.locator("#answer")).to_contain_text("1.913 ± 0.038 loss at 4m, 0.492")
    expect(page.locator("#leaderboard h4")).to_contain_text(["At 4m, the final", "At 1m", "At 15s"])
    rows = json.loads(cli(tmp_path, "leaderboard", "--json"))
    printed = cli(tmp_path, "leaderboard", "--top", "99").split("\nAt ")[1:]
    for budget, table, text in zip((240, 60, 15), page.locator("#leaderboard table").all(), printed, strict=True):
        names = [row["name"] for row in rows if row["budget"] == budget]
        shown = table.locator("td.name").all_inner_texts()
        assert shown == names[: len(shown)]
        assert re.findall(r"^ *(\d+)  \w+  +(\S+)", text, re.MULTILINE) == [
            (str(rank), name) for rank, name in enumerate(names, 1)
        ]
    expect(page.locator("#leaderboard")).to_contain_text("from start (-0.20 at 15s): lr 0.5 -> 0.3")
    assert "was 2.53 at 15s" in cli(tmp_path, "trials")
    for words in ("net~2", "start", "15s", "4m"):
        expect(page.locator("#ladder svg").first).to_contain_text(words)
    expect(page.locator("#prediction")).to_contain_text("only the ones that climbed")
    page.set_viewport_size({"width": 360, "height": 700})
    assert_legible(page, 360)


def test_contributions_add_up_to_the_champions_lead(night):
    history = history_of(night)
    first, *_, champion = lineage = history.lineage(history.champion())
    tallies = findings.by_proposer(history)
    assert sum(own.gain for own in tallies) == pytest.approx(
        fmean(history.scores(first.id)) - fmean(history.scores(champion.id))
    )
    assert (sum(own.steps for own in tallies), sum(own.candidates for own in tallies)) == (
        len(lineage) - 1,
        len(history.candidates),
    )


def test_an_edit_counts_for_the_lock_group_that_it_touched(tmp_path):
    groups = {"gate": ["mlp.gated"], "width": ["mlp.hidden_dim"]}
    locks = {"builtin": False, "groups": groups, "entry_weight": 1, "domains": {"*": "fixed", "mlp.*": "free"}}
    history = search(make_workspace(tmp_path, search={"strategy": "mcmc", "locks": locks}), 30).history
    tallies = {own.name: own for own in findings.by_lock_group(history, read_moves(Workspace(tmp_path), []))}
    edits = [one.edit for one in history.candidates.values() if one.proposer == "mcmc"]
    assert tallies["gate"].candidates == sum("gated" in edit for edit in edits) > 0
    assert tallies["gate"].gain == pytest.approx(0.2, abs=0.02)


def test_a_ladders_champion_is_shown_with_the_recipe_that_it_ran_with(tmp_path, cli):
    batches = {}

    def noting_the_batch(job):
        batches[job.budget.tokens] = job.params["train.batch"]
        return landscape(job)

    make_workspace(tmp_path, task={"defaults": "auto"}, budget={"final_tokens": 32000}, search={"strategy": "none"})
    search(tmp_path, 8, noting_the_batch)
    scaled = f"at 32,000 tokens: .*batch {batches[32000]}"
    assert re.search(scaled, cli(tmp_path, "show", "champion"))
    cli(tmp_path, "report", "--no-test")
    assert re.search(scaled, (tmp_path / "runs/test/report.html").read_text("utf-8"))

    cli(make_workspace(tmp_path, task={"defaults": "auto"}, budget={"final_tokens": 64000}), "report")
    assert "has another final budget" in (tmp_path / "runs/test/report.html").read_text("utf-8")


@pytest.mark.parametrize("name", ANCHORS)
def test_every_field_leads_to_its_code(name):
    setting = load(ANCHORS[name].path)
    links = linked(setting)
    pieces = links.pieces
    lines = links.python
    assert parse(json.loads("".join(piece.text for piece in pieces))) == setting
    for piece in filter(lambda piece: piece.field, pieces):
        key = json.loads(piece.text)
        assert piece.field.endswith(key)
        assert piece.lines[0] > lines.index("def build(vocab_size: int) -> nn.Module:")
        if key in ("d_model", "n_heads", "hidden_dim", "window", "top_k", "act", "chunk"):
            assert f"{key}=" in lines[piece.lines[0] - 1]


def test_an_empty_search_and_a_file_that_is_not_ours(tmp_path, opened, cli):
    cli(tmp_path, "init")
    for _ in range(2):
        cli(tmp_path, "report", "--out", "morning.html")
    expect(opened(tmp_path / "morning.html").locator("#empty")).to_contain_text("has not begun")
    assert not (tmp_path / "runs").exists()
    with pytest.raises(InputError, match="is no earlier report"):
        cli(tmp_path, "report", "--out", "loop.yaml")


def test_a_command_that_maximises_with_conditional_parameters(tmp_path, opened, cli):
    def accuracy(job):
        return Outcome(
            State.DONE, -1e-6 * (math.log(job.params["lr"]) ** 2 + random.Random(job.seed).random()), seconds=2
        )

    space = {
        "lr": {"low": 0.01, "high": 10.0, "log": True},
        "kind": ["-a", "b"],
        "extra": {"values": [1, 2], "when": {"kind": "b"}},
    }
    search(make_project(tmp_path, "", task={"direction": "maximize"}, space=space), 40, accuracy)
    cli(tmp_path, "report")
    page = opened(tmp_path / "runs/test/report.html")
    expect(page.locator("#test")).to_contain_text("holds no data back")
    expect(page.locator("#leaderboard")).to_contain_text("Higher is better")
    expect(page.locator("#importance tr").first).to_contain_text("lr")
    rows = list(csv.DictReader(io.StringIO(cli(tmp_path, "leaderboard", "--csv"))))
    assert ({row["params.kind"] for row in rows}, float(rows[0]["score"]) < 0) == ({"'-a", "b"}, True)


@pytest.mark.parametrize("bound", [50, 0.5])
def test_the_trade_off_with_a_champion_and_without(tmp_path, opened, cli, bound):
    def timed(job):
        width = job.params["width"]
        return Outcome(State.DONE, 1 / width, seconds=2, metrics={HOSTILE: 10 * width})

    task = {"constraints": {HOSTILE: {"max": bound}}, "deterministic": True}
    search(make_project(tmp_path, "", task=task, space={"width": [1, 2, 4, 8]}, search={"strategy": "grid"}), 9, timed)
    cli(tmp_path, "report")
    page = opened(tmp_path / "runs/test/report.html")
    for words in (HOSTILE, "infeasible"):
        expect(page.locator("#costs svg")).to_contain_text(words)
    expect(page.locator("#costs")).to_contain_text("would lead with 0.1250")
    assert page.locator("#leaderboard td", has_text="infeasible").count() == (1 if bound == 50 else 4)
    assert page.locator("#empty").count() == (0 if bound == 50 else 1)


def test_no_cell_of_the_spreadsheet_is_a_formula(night, cli):
    text, rows = cli(night, "leaderboard", "--csv"), json.loads(cli(night, "leaderboard", "--json"))
    read = list(csv.DictReader(io.StringIO(text)))
    assert [(row["candidate"], float(row["score"])) for row in read] == [
        (row["candidate"], row["score"]) for row in rows
    ]
    assert HOSTILE in {row["edit"].replace("'", "") for row in read}
    for separator in ",;\t":
        assert not [
            cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row if cell[:1] in ("=", "@")
        ]


def test_the_score_on_the_test_split_is_measured_once(night, opened):
    first = report(night, "report")
    assert "Training" not in (again := nightloop(night, "report", "--json")).stderr
    [entry] = report(night, "compare", "champion", "--test", "--seeds", "3")["entries"]
    assert first["test_score"] == json.loads(again.stdout)["test_score"] == entry["score"]
    expect(opened(night / "runs/test/report.html").locator("#test")).to_contain_text(
        format_estimate(entry["score"], entry["interval"])
    )
