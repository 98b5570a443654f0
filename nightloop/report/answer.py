"""The sentence that opens the report: what won, by how much, and how sure that is."""

from collections.abc import Mapping
from dataclasses import dataclass

from nightloop.rounding import format_estimate, format_with_error
from nightloop.runs.ledger.comparison import Entry
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import FRESH_SEEDS, Role, Ruling, Verdict
from nightloop.runs.views.format import BASELINE_NAMES
from nightloop.runs.views.leaderboard import Row, Standing, row_of
from nightloop.runs.views.scores import at_rung, trial_noise
from nightloop.stats import error_of_difference
from nightloop.units import count_seeds


@dataclass(frozen=True, kw_only=True)
class Answer:
    """One sentence, in two parts, and what may be added to it."""

    head: str
    """The words that stand out."""
    rest: str
    has_winner: bool = False
    afterword: str = ""


def answer(history: History, rows: list[Row], baselines: Mapping[str, float]) -> Answer:
    """Sum a search up. `rows` are those of the final budget."""
    at_budget = at_rung(history, history.final_budget)
    if not rows or not rows[0].champion:
        return Answer(head="Nothing has won", rest=f": {_why_no_champion(history, rows, at_budget)}.")
    champion = rows[0]
    win = _winning_verdict(history, champion)
    afterword = _untested_leader(history, rows)
    if win is None or champion.proposer == Role.START:
        standing = _unbeaten(history, champion, baselines, at_budget)
        return Answer(head="Nothing was proven better", rest=f" than {standing}.", afterword=afterword)

    if champion.standing.is_ranked:
        margins = [_against_start(history, champion, at_budget), against_baseline(history, champion, baselines)]
        result = f"it scores {_score(history, champion)}{at_budget}, {' and '.join(filter(None, margins))}"
        rest = f": {result}; {_how_sure(history, champion, win)}."
    else:
        rest = ", but on other hardware or inputs, and it has no score on the present ones."
    return Answer(head=f"{champion.name} won", rest=rest, has_winner=True, afterword=afterword)


def _why_no_champion(history: History, rows: list[Row], at_budget: str) -> str:
    if not history.trials:
        return "this search has not begun"
    if any(row.breach for row in rows):
        return f"every candidate that has a score{at_budget} breaks a constraint"
    if rows:
        return f"no trial has a score{at_budget} that counts"
    return f"no trial has a score{at_budget}"


def _winning_verdict(history: History, champion: Row) -> Verdict | None:
    """The verdict in which the champion beat another. It has none if it was crowned for want of one."""
    for verdict in reversed(history.verdicts):
        is_a_win = verdict.ruling is Ruling.BETTER and history.is_final(verdict.budget)
        if is_a_win and verdict.challenger == champion.candidate:
            return verdict
    return None


def _unbeaten(history: History, champion: Row, baselines: Mapping[str, float], at_budget: str) -> str:
    """Describe a champion that the search has not improved on."""
    who = f"{champion.name}, which leads without a test and"
    if champion.proposer == Role.START:
        who = f"the start, {champion.name}, which"
    if not champion.standing.is_ranked:
        return f"{who} has no score on the present hardware and inputs"
    words = f"{who} scores {_score(history, champion)}{at_budget}"
    if champion.seeds == 1 and not history.repeats(champion.candidate):
        words += f" on {count_seeds(1, '', champion.seeded)}"
    if baselines:
        words += f", {against_baseline(history, champion, baselines)}"
    return words


def _score(history: History, row: Row) -> str:
    return f"{format_estimate(row.score, row.interval, noise=trial_noise(history))} {history.objective.metric}"


def start_row(history: History) -> Row | None:
    """The start that the search had to beat: the last that was champion, or else the one with the best score."""
    crowned = [history.candidates[verdict.challenger] for verdict in history.verdicts if verdict.ruling.crowns]
    for candidate in (*reversed(crowned), *history.ranked()):
        if candidate.proposer == Role.START and history.loss(candidate.id) is not None:
            return row_of(history, candidate)
    return None


def _against_start(history: History, champion: Row, at_budget: str) -> str:
    start = start_row(history)
    if start is None:
        return f"where the start has no score{at_budget or ' to compare'}"
    name = f"{start.name}, which breaks a constraint" if start.breach else start.name
    error = None
    if all(row.interval or history.repeats(row.candidate) for row in (champion, start)):
        error = error_of_difference([(row.interval, row.seeds) for row in (champion, start) if row.interval])
    return _margin(history, champion.score, start.score, error, f"the start ({name})")


def against_baseline(history: History, row: Row | Entry, baselines: Mapping[str, float]) -> str:
    """As in `0.128 ± 0.012 better than the best baseline (5-gram with cache)`. Counting has no noise of its own."""
    if not baselines or row.score is None:
        return ""
    name = min(baselines, key=baselines.__getitem__)
    error = row.interval[1] - row.score if row.interval else None
    return _margin(history, row.score, baselines[name], error, f"the best baseline ({BASELINE_NAMES[name]})")


def _margin(history: History, score: float, rivals_score: float, error: float | None, rival: str) -> str:
    """Say how far a score is from a rival's. An `error` of None is unknown, and one of 0 is none."""
    gain = history.objective.loss(rivals_score - score)
    if gain == 0 or (error and abs(gain) <= error):
        gap = f"{format_with_error(abs(gain), error or 0)} {'better' if gain >= 0 else 'worse'}"
        return f"within noise of {rival}, at {gap}" if gain else f"the same as {rival}"
    amount = f"about {abs(gain):.2g}" if error is None else format_with_error(abs(gain), error)
    return f"{amount} {'better' if gain > 0 else 'worse'} than {rival}"


def _how_sure(history: History, champion: Row, win: Verdict) -> str:
    if history.objective.exact:
        return "that is exact, as the objective is declared deterministic"
    if champion.standing is Standing.UNSEEDED:
        if history.repeats(champion.candidate):
            return "reruns give the same scores, but the seed changes nothing, so the gain may be one seed's luck"
        return "it won on new runs, but the seed does not reach the script, so the gain may be one seed's luck"

    victory = "it won its test on fresh seeds"
    if not history.stands(win):
        victory = "it won its test on other hardware or inputs"
    if champion.standing is Standing.CHAMPION:
        return f"{victory}, and was then measured on {champion.seeds} more"
    measured = len([trial for trial in history.fresh_champion_trials() if trial.sound])
    if measured:
        return f"{victory}, but these figures are rough, as only {measured} of its {FRESH_SEEDS} measurements have run"
    return f"{victory}, but has not been measured since, so these figures may flatter it"


def _untested_leader(history: History, rows: list[Row]) -> str:
    """Name a candidate that looks better than the champion, and has not lost to it."""
    champion = rows[0]
    if not champion.standing.is_ranked:
        return ""
    for row in rows[1:]:
        is_ahead = history.objective.loss(row.score - champion.score) < 0
        if is_ahead and row.standing in (Standing.LEADER, Standing.ON_TRIAL):
            state = "has had no test" if row.standing is Standing.LEADER else "has not finished its test"
            seeds = count_seeds(row.seeds, "", row.seeded)
            return f"{row.name} looks better, with {_score(history, row)} on {seeds}, but {state}: that may be luck."
    return ""
