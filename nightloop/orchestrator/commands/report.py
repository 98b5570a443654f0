"""`nightloop report`: measure the champion on the test split, and write the page."""

from dataclasses import dataclass
from pathlib import Path

from nightloop.errors import InputError, NightloopError
from nightloop.orchestrator.commands.guard import started_by_the_agent
from nightloop.orchestrator.commands.submit import is_attended
from nightloop.orchestrator.engine.plan import comparison_plan
from nightloop.orchestrator.engine.session import run_search
from nightloop.orchestrator.engine.status import Display
from nightloop.report.page import HeldOutScore, is_a_report, render
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views.read import SearchState, read_search
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design
from nightloop.search.verdicts.comparison import results
from nightloop.system.files import replacing
from nightloop.tasks.fingerprint import has_another_final_budget, require_same_task
from nightloop.tasks.registry import read_moves

TEST_SEEDS = 3


@dataclass(frozen=True, kw_only=True)
class WrittenReport:
    """Where the report is, and the champion's score on the test split if it has one."""

    path: Path
    test_score: float | None


def write_report(workspace: Workspace, out: Path | None, may_train: bool, display: Display) -> WrittenReport:
    """Write the report to `out`, or else into the search's folder. No file but an earlier report is replaced."""
    search = read_search(workspace)
    path = (out or workspace.search / "report.html").resolve()
    if path.is_dir() or (out and path.exists() and not is_a_report(path)):
        raise InputError(f"{path} exists, and is no earlier report. Give --out another file.")
    if out is None:
        workspace.create_storage()
    held_out = _held_out_score(workspace, search, may_train, display)
    display.phase("Drawing")
    page = render(workspace, search, read_moves(workspace, []), held_out)
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    return WrittenReport(path=path, test_score=held_out.score)


def _held_out_score(workspace: Workspace, search: SearchState, may_train: bool, display: Display) -> HeldOutScore:
    """Get the champion's score on the test split, or the reason why it has none."""
    if not search.history.traits.has_test_split:
        return HeldOutScore(why_none="This kind of task holds no data back for a test.")
    champion = search.history.champion()
    if champion is None:
        return HeldOutScore(why_none="There is no champion yet.")
    if started_by_the_agent():
        return HeldOutScore(why_none="The test split is not for the loop's own agent.")
    if has_another_final_budget(workspace.config.budget, search.metadata):
        return HeldOutScore(why_none="loop.yaml has another final budget than this champion was chosen at.")
    try:
        require_same_task(workspace, search.history, search.metadata)
        return _measure(workspace, search, champion, may_train, display)
    except NightloopError as error:
        return HeldOutScore(why_none=f"It could not be measured: {error}")


def _measure(
    workspace: Workspace, search: SearchState, champion: Candidate, may_train: bool, display: Display
) -> HeldOutScore:
    """Run a comparison whose one entry is the champion. It has a ledger, so a second report finds it done."""
    entries = [(champion.name, Design.of(champion))]
    search_is_running = is_attended(workspace)
    plan = comparison_plan(workspace, entries, TEST_SEEDS, "test", display.phase)
    if may_train and not search_is_running and read_search(plan.workspace).history.finished < TEST_SEEDS:
        display.tell(f"Training {champion.name} {TEST_SEEDS} more times, for the test split. --no-test skips it.")
        run_search(plan, display, trials=None, more_seconds=None)

    comparison = read_search(plan.workspace)
    [entry] = results(comparison.history, entries, workspace.config.search.seed, TEST_SEEDS)
    if entry.score is not None and _text_of(comparison) == _text_of(search):
        return HeldOutScore(entry=entry, baselines=comparison.metadata.baselines)
    if entry.failures:
        return HeldOutScore(why_none=f"It could not be measured: {entry.failures[-1]}.")
    if entry.score is not None:
        return HeldOutScore(why_none="It could not be measured: the text has changed.")
    if search_is_running:
        return HeldOutScore(why_none="Measuring it now would disturb the running search.")
    return HeldOutScore(why_none="It was not measured.")


def _text_of(search: SearchState) -> object:
    return search.metadata.fingerprint["task.data"]
