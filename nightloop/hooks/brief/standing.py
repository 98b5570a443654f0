"""The brief's facts: the champion, the task, and what has failed."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from statistics import stdev

from nightloop.config.loop_yaml import Config
from nightloop.hooks.brief.ideas import label
from nightloop.models.parse import parse
from nightloop.rounding import format_score
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.ledger.records import Role, Trial
from nightloop.runs.views.causes import cause_of
from nightloop.runs.views.format import cautions, describe_score, format_metrics, format_scores
from nightloop.runs.views.leaderboard import row_of
from nightloop.search.verdicts.target import effective_target
from nightloop.search.walk.locks import Groups, bound_paths
from nightloop.search.walk.parentage import describe_edit

MOST_METRICS = 8
MOST_FAILURES = 5
RECENT_TRIALS = 500
"""How far back failures are looked for."""


def status(config: Config, history: History) -> list[str]:
    lines = list(_champion(history))
    for subject, caution in cautions(history).items():
        if subject == "Seed":  # starting anew is the user's business, so the agent is not given that advice
            lines.append("The trial's seed makes no difference here. An edit of a seed is rejected.")
        else:
            lines.append(caution)
    return [*lines, _objective(config, history), _progress(config, history)]


def champions_design(history: History) -> list[str]:
    champion = history.champion()
    lines = []
    if champion and champion.params:
        lines.append(f"Its parameters, which a submission gets unless it sets its own: {json.dumps(champion.params)}")
    if champion and not champion.code:
        lines.append(f"Its setting: {json.dumps(champion.setting)}")
    return lines


def task(config: Config, metadata: Metadata) -> Iterator[str]:
    """What the candidates learn from, and what they are held to."""
    if config.objective.constraints:
        yield f"A champion must keep: {', '.join(map(str, config.objective.constraints))}."
    yield from config.task.describe_data()
    if metadata.training_tokens:
        yield f"The training text has {metadata.training_tokens:,} tokens."
    if metadata.wiring:
        yield f"Wiring: {metadata.wiring}."
    if metadata.baselines:
        yield f"Counting alone scores: {format_scores(metadata.baselines)}."


def failures(history: History) -> Iterator[str]:
    """The latest of the tuner's trials that failed, for each cause. An idea's failure is in its row."""
    recent = list(islice(reversed(history.trials.values()), RECENT_TRIALS))
    latest_by_cause: dict[str, Trial] = {}
    for trial in reversed(recent):
        is_idea = history.candidates[trial.candidate].proposer == Role.SUBMIT
        if trial.at_fault and history.is_current(trial) and not is_idea:
            latest_by_cause[cause_of(trial).kind] = trial
    for trial in islice(reversed(latest_by_cause.values()), MOST_FAILURES):
        candidate = history.candidates[trial.candidate]
        yield f"{label(history, candidate)}: {cause_of(trial).detail}; {describe_edit(history, candidate) or 'no edit'}"


def locks(history: History, groups: Groups) -> Iterator[str]:
    """The lock groups that bear on the champion."""
    champion = history.champion()
    names: Iterable[str] = ()
    if champion and not champion.code:
        names = bound_paths(parse(champion.setting), groups)
    elif not history.traits.edits_settings:
        names = groups
    for name in names:
        yield f"{name}: {', '.join(groups[name].members)}"


def _champion(history: History) -> Iterator[str]:
    champion = history.champion()
    row = row_of(history, champion) if champion else None
    if champion is None or row is None:
        if not history.why_no_final_score():  # that is among the cautions
            yield "There is no champion yet."
        return
    yield f"Champion: {label(history, champion)}, {describe_score(history, row)}."
    if row.metrics:
        yield f"Its other metrics: {format_metrics(dict(islice(row.metrics.items(), MOST_METRICS)))}."
    scores = history.scores(champion.id)
    if len(set(scores)) > 1:
        between = "seed to seed" if row.seeded else "run to run"
        yield f"Noise: {stdev(scores):.2g} from {between}. A smaller gain is seldom promoted."


def _objective(config: Config, history: History) -> str:
    direction = "Higher" if config.objective.maximize else "Lower"
    sentence = f"{direction} {config.objective.metric} is better."
    if config.target is not None:
        sentence += f" The target is {format_score(effective_target(history, config.target))}."
    return sentence


def _progress(config: Config, history: History) -> str:
    budget = config.budget
    limit = f" of {budget.trials}" if budget.trials else ""
    sentence = f"{history.finished}{limit} trials have run."
    if budget.short_rung is None or budget.final_rung is None:
        return sentence
    short = budget.describe(budget.short_rung)
    if not budget.is_ladder:
        return f"{sentence} Each has {short}."
    sentence += (
        f" Most have {short}, but an idea is judged at {budget.describe(budget.final_rung)}, so aim at that. "
        "It first has a shorter trial, which can only turn it away."
    )
    if config.defaults.is_fitted:
        sentence += f" Parameters are those for {short}: longer trials scale batch, rates and regularisers."
    return sentence
