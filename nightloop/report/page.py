"""Puts the findings and the charts into page.html. Jinja escapes all but our own style, script and SVG."""

import base64
import hashlib
import re
import time
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup, escape

from nightloop.models.parse import parse
from nightloop.report import findings, ladder
from nightloop.report.answer import against_baseline, answer, start_row
from nightloop.report.axis import Axis, difference_axis, leaderboard_axis
from nightloop.report.challenges import lost_challenges, screened_only
from nightloop.report.charts.budgets import long_against_short, score_against_budget
from nightloop.report.charts.canvas import LAPTOP, PHONE, TABLET
from nightloop.report.charts.costs import score_against_metric
from nightloop.report.charts.progress import champion_over_time
from nightloop.report.linking import LinkedSetting, linked
from nightloop.report.trade_offs import best_infeasible, trade_offs
from nightloop.rounding import estimate_parts
from nightloop.runs.ledger.comparison import Entry
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views import format as wording
from nightloop.runs.views.candidate import LineageStep, describe_scaling, lineage_of
from nightloop.runs.views.causes import Failure, failures, has_a_cause
from nightloop.runs.views.comparisons import read_comparisons
from nightloop.runs.views.diff import diff_from_parent, mask_of
from nightloop.runs.views.leaderboard import Row, leaderboard
from nightloop.runs.views.passes import describe_passes, passes_of
from nightloop.runs.views.read import SearchState
from nightloop.runs.views.scores import ScoreWriter, at_rung, has_rank, rows_by_rung, rung_heading
from nightloop.runs.workspace import Workspace
from nightloop.search.walk.moves import Moves
from nightloop.search.walk.parentage import describe_edit, kept_params
from nightloop.units import compact, format_duration

ROWS_SHOWN = 25
ROWS_OF_A_SHORT_RUNG = 8
CHALLENGES_SHOWN = 25
COMPARISONS_SHOWN = 10
CAUSES_SHOWN = 20
DIFF_LINES_SHOWN = 300
LONGEST_DIFF_LINE = 400
_UNBREAKABLE = re.compile(r"\b[\d.]{1,20} ± [\d.]{1,20}\b|-&gt;")
_END_OF_OUR_TITLE = b": nightloop report</title>"


@dataclass(frozen=True, kw_only=True)
class HeldOutScore:
    """The champion's score on the test split with the baselines there, or why it has none."""

    entry: Entry | None = None
    baselines: dict[str, float] | None = None
    why_none: str = ""

    @property
    def score(self) -> float | None:
        return self.entry.score if self.entry else None


@dataclass(frozen=True, kw_only=True)
class _ChampionSections:
    """What the page shows only when there is a champion."""

    candidate: Candidate
    score: str
    scaling: str | None
    passes: float | None
    reigns: list[findings.Reign]
    progress_charts: dict[str, str]
    """By the name of the screen that each is drawn for."""
    lineage: list[tuple[LineageStep, list[str]]]
    """Each step, with its diff from the one before."""
    proposers: list[findings.Contribution]
    lock_groups: list[findings.Contribution]
    importance: dict[str, float]
    linked: LinkedSetting | None
    model_source: str | None


@dataclass(frozen=True, kw_only=True)
class _Board:
    """The first rows of the leaderboard at one budget."""

    heading: str | None
    """Only a ladder's have one."""
    rows: list[Row]
    length: int
    axis: Axis


@dataclass(frozen=True, kw_only=True)
class _LadderSection:
    """What the page shows only of a ladder."""

    predictions: list[ladder.Prediction]
    charts: list[str]
    summary: str


def is_a_report(path: Path) -> bool:
    return _END_OF_OUR_TITLE in path.read_bytes()


def render(workspace: Workspace, search: SearchState, moves: Moves, held_out: HeldOutScore) -> str:
    """Build the whole page."""
    history = search.history
    rows = leaderboard(history)
    final_rows = [row for row in rows if history.is_final(row.budget)]
    champion = None
    if final_rows and final_rows[0].champion:
        champion = _champion_sections(workspace, search, final_rows, moves)
    with open_ledger(workspace.ledger) as ledger:
        notes = ledger.notes()
    script = _asset("page.js")
    template = _jinja(history).get_template("page.html")
    return template.render(
        style=_asset("page.css"),
        script=script,
        # The page's security policy lets no script run but the one with this hash.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        date=time.strftime("%Y-%m-%d %H:%M"),
        config=workspace.config,
        search=search,
        counts={state: count for state, count in search.trials_by_state.items() if count},
        answer=answer(history, final_rows, search.metadata.baselines),
        cautions=wording.cautions(history).values(),
        champion=champion,
        held_out=held_out,
        ladder=_ladder_section(search, rows),
        boards=_boards(history, rows),
        final_rows=final_rows,
        challenges=lost_challenges(history),
        screened_only=screened_only(history),
        comparisons=read_comparisons(workspace),
        trade_offs=[score_against_metric(history, one) for one in trade_offs(history, final_rows)],
        best_infeasible=best_infeasible(history, final_rows),
        failures=_masked_failures(workspace, history),
        shown={"challenges": CHALLENGES_SHOWN, "comparisons": COMPARISONS_SHOWN, "causes": CAUSES_SHOWN},
        notes=notes,
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _jinja(history: History) -> Environment:
    """Set Jinja up with the functions that put this history into words."""
    jinja = Environment(
        loader=FunctionLoader(_asset), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.globals |= {
        "history": history,
        "metric": history.objective.metric,
        "scores": ScoreWriter(history),
        "at_final": at_rung(history, history.final_budget),
        "at_shortest": at_rung(history, findings.shortest_rung(history)),
        "constraint_columns": wording.constraint_columns(history),
        "constraints": wording.describe_constraints(history),
        "difference_axis": difference_axis,
        "estimate_parts": estimate_parts,
    }
    jinja.filters |= {
        "against_baseline": partial(against_baseline, history),
        "constrained_measures": partial(wording.constrained_measures, history),
        "edit": partial(describe_edit, history),
        "kept_params": partial(kept_params, history),
        "rung": history.describe_budget,
        "verdict": partial(wording.describe_verdict, history),
        "baselines": wording.format_scores,
        "compact": compact,
        "duration": format_duration,
        "passes": describe_passes,
        "seeds": wording.describe_seeds,
        "short_id": wording.short_id,
        "standing": wording.describe_standing,
        "unbroken": _unbroken,
    }
    jinja.tests["ranked"] = has_rank
    return jinja


def _unbroken(text: str) -> Markup:
    """Escape a text, and keep its estimates and its arrows each on one line."""
    return Markup(_UNBREAKABLE.sub(r'<span class="short">\g<0></span>', str(escape(text))))


def _champion_sections(workspace: Workspace, search: SearchState, rows: list[Row], moves: Moves) -> _ChampionSections:
    history = search.history
    champion = history.candidates[rows[0].candidate]
    reigns = findings.reigns(history)
    return _ChampionSections(
        candidate=champion,
        score=wording.describe_score(history, rows[0]),
        scaling=describe_scaling(workspace.config, history, rows[0]),
        passes=passes_of(search, champion.id),
        reigns=reigns,
        progress_charts={
            layout.name: champion_over_time(history, reigns, search.metadata.baselines, layout)
            for layout in (LAPTOP, TABLET, PHONE)
        },
        lineage=[(step, _short_diff(workspace, history, step.candidate)) for step in lineage_of(history, champion)],
        proposers=findings.by_proposer(history),
        lock_groups=findings.by_lock_group(history, moves),
        importance=findings.importance(history, workspace.config.space),
        linked=_linked_setting(champion),
        model_source=_model_source(workspace, champion),
    )


def _boards(history: History, rows: list[Row]) -> list[_Board]:
    boards = []
    for budget, alike in rows_by_rung(history, rows).items():
        first = alike[: ROWS_SHOWN if history.is_final(budget) else ROWS_OF_A_SHORT_RUNG]
        heading = rung_heading(history, budget) if budget else None
        axis = leaderboard_axis(first, history.objective)
        boards.append(_Board(heading=heading, rows=first, length=len(alike), axis=axis))
    return boards


def _ladder_section(search: SearchState, rows: list[Row]) -> _LadderSection | None:
    history = search.history
    climbs = ladder.climbs(history, rows, start_row(history))
    if len(history.rungs) < 2 or not climbs:
        return None
    charts = [score_against_budget(history, climbs, search.metadata.baselines)]
    predictions = ladder.predictions(history)
    if predictions and len(predictions[0].scores) > 2:
        charts.append(long_against_short(history, predictions[0]))
    summary = ladder.summary(history, predictions[0]) if predictions else ""
    return _LadderSection(predictions=predictions, charts=charts, summary=summary)


def _masked_failures(workspace: Workspace, history: History) -> list[Failure]:
    """Group the failures. A log may have been written before a secret was known, and a report is passed on."""
    failed = list(filter(has_a_cause, history.trials.values()))
    if not failed:
        return []
    return failures(failed, workspace.log_of, mask_of(workspace))


def _short_diff(workspace: Workspace, history: History, candidate: Candidate) -> list[str]:
    lines = diff_from_parent(workspace, history, candidate)
    shown = [line[:LONGEST_DIFF_LINE] for line in lines[:DIFF_LINES_SHOWN]]
    if len(lines) > len(shown):
        shown.append(f"@@ {len(lines) - len(shown):,} more lines: nightloop show {wording.short_id(candidate.id)} @@")
    return shown


def _linked_setting(champion: Candidate) -> LinkedSetting | None:
    if champion.code:
        return None
    return linked(parse(champion.setting))


def _model_source(workspace: Workspace, champion: Candidate) -> str | None:
    """Return the champion's model file, if it is one. A whole project is too much to show."""
    if champion.code is None or workspace.config.task.traits.snapshots_project:
        return None
    return workspace.store.model_source(champion.code).decode("utf-8-sig", "replace")
