"""Puts the findings and the charts into page.html. Jinja escapes all but our own style, script and SVG."""

import base64
import hashlib
import time
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from nightloop.config.constraints import figure
from nightloop.models.parse import parse
from nightloop.report import charts, findings
from nightloop.report.linking import LinkedSetting, linked
from nightloop.report.trade_offs import best_infeasible, trade_offs
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views import format as wording
from nightloop.runs.views.candidate import LineageStep, lineage_of
from nightloop.runs.views.diff import diff_from_parent
from nightloop.runs.views.leaderboard import Row, leaderboard
from nightloop.runs.views.passes import describe_passes, passes_of
from nightloop.runs.views.read import SearchState
from nightloop.runs.workspace import Workspace
from nightloop.search.verdicts.comparison import Entry
from nightloop.search.walk.moves import Moves
from nightloop.units import compact, format_duration

ROWS_SHOWN = 25
CAUSES_SHOWN = 20
DIFF_LINES_SHOWN = 300
LONGEST_DIFF_LINE = 400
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
    passes: float | None
    reigns: list[findings.Reign]
    all_won_on_seeds: bool
    """Whether every champion's trials differed by their seeds."""
    progress_chart: str
    lineage: list[tuple[LineageStep, list[str]]]
    """Each step, with its diff from the one before."""
    proposers: list[findings.Contribution]
    lock_groups: list[findings.Contribution]
    importance: dict[str, float]
    linked: LinkedSetting | None
    model_source: str | None


@dataclass(frozen=True, kw_only=True)
class _Axis:
    """The range of scores that the leaderboard's bars are drawn in."""

    start: float
    length: float


def is_a_report(path: Path) -> bool:
    return _END_OF_OUR_TITLE in path.read_bytes()


def render(workspace: Workspace, search: SearchState, moves: Moves, held_out: HeldOutScore) -> str:
    """Build the whole page."""
    history = search.history
    rows = leaderboard(history)
    champion = None
    if rows and rows[0].champion:
        champion = _champion_sections(workspace, search, rows, moves)
    with open_ledger(workspace.ledger) as ledger:
        notes = ledger.notes()
    script = _asset("page.js")
    template = _jinja().from_string(_asset("page.html"))
    return template.render(
        style=_asset("page.css"),
        script=script,
        # The page's security policy lets no script run but the one with this hash.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        date=time.strftime("%Y-%m-%d %H:%M"),
        config=workspace.config,
        search=search,
        history=history,
        counts={state: count for state, count in search.trials_by_state.items() if count},
        cautions=wording.cautions(history).values(),
        champion=champion,
        held_out=held_out,
        rows=rows[:ROWS_SHOWN],
        axis=_leaderboard_axis(rows[:ROWS_SHOWN]),
        trade_offs=[charts.score_against_metric(history, one) for one in trade_offs(history, rows)],
        best_infeasible=best_infeasible(history, rows),
        failures=findings.failures(history)[:CAUSES_SHOWN],
        notes=notes,
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _jinja() -> Environment:
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.globals["describe_verdict"] = wording.describe_verdict
    jinja.globals["format_scores"] = wording.format_scores
    jinja.globals["constrained_measures"] = wording.constrained_measures
    jinja.globals["constraint_columns"] = wording.constraint_columns
    jinja.globals["describe_constraints"] = wording.describe_constraints
    jinja.filters |= {
        "figure": figure,
        "metrics": wording.format_metrics,
        "compact": compact,
        "duration": format_duration,
        "headline": wording.headline,
        "margin": wording.format_margin,
        "marked_score": wording.marked_score,
        "score": wording.format_score,
        "seeds": wording.describe_seeds,
        "short_id": wording.short_id,
        "passes": describe_passes,
        "standing": wording.describe_standing,
    }
    return jinja


def _champion_sections(workspace: Workspace, search: SearchState, rows: list[Row], moves: Moves) -> _ChampionSections:
    history = search.history
    champion = history.candidates[rows[0].candidate]
    reigns = findings.reigns(history)
    champions = [verdict.challenger for verdict in history.verdicts if verdict.ruling.crowns]
    return _ChampionSections(
        candidate=champion,
        score=wording.describe_score(history, rows[0]),
        passes=passes_of(search, champion.id),
        reigns=reigns,
        all_won_on_seeds=all(map(history.takes_seed, champions)),
        progress_chart=charts.champion_over_time(history, reigns, search.metadata.baselines),
        lineage=[(step, _short_diff(workspace, history, step.candidate)) for step in lineage_of(history, champion)],
        proposers=findings.by_proposer(history),
        lock_groups=findings.by_lock_group(history, moves),
        importance=findings.importance(history, workspace.config.space),
        linked=_linked_setting(champion),
        model_source=_model_source(workspace, champion),
    )


def _leaderboard_axis(rows: list[Row]) -> _Axis:
    """Fit an axis to the ranked rows. An interval over only two seeds is so wide that it may run off the axis."""
    points: list[float] = []
    for row in rows:
        if not row.standing.is_ranked:
            continue
        if row.interval and row.seeds > 2:
            points += row.interval
        else:
            points.append(row.score)
    lowest = min(points, default=0)
    spread = max(points, default=0) - lowest
    margin = 0.05 * spread or 1
    return _Axis(start=lowest - margin, length=spread + 2 * margin)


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
