"""A search in memory under a time limit: the real strategy, with workers on a clock that only trials advance."""

import math
from dataclasses import replace

from benchmarks.replay import finished
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import State
from nightloop.search import strategy
from nightloop.search.proposal import Situation
from nightloop.search.verdicts.rulings import next_ruling


def clocked_search(config, starts, moves, score, *, seconds, workers=1, overhead=0.0) -> History:
    """The history at the end of a search. A trial takes its budget, as seconds, and the overhead.

    `score(candidate, trial)` is as for `benchmarks.replay`. The strategy is told the time as the engine would tell it.
    """
    budget = config.budget
    final_budget = budget.final_rung if budget.is_ladder else None
    history = History(objective=config.objective, final_budget=final_budget)
    state = {}
    now = 0.0
    running = {}
    """The time at which each ends, by its number."""

    def situation_now():
        free_from = [*running.values(), *[now] * (workers - len(running))]
        left = [seconds - moment for moment in free_from]
        horizon = len(history.trials) + sum(time // (budget.final_rung + overhead) for time in left)
        return Situation(
            config=config,
            starts=starts,
            moves=moves,
            history=history,
            state=state,
            workers=workers,
            horizon=math.inf if budget.is_ladder else horizon,
            seconds_left=sum(left),
            longest_seconds=max(left),
            overhead_seconds=overhead,
        )

    while True:
        situation = situation_now()
        has_room = len(running) < workers and now + budget.short_rung + overhead <= seconds
        proposal = strategy.propose(situation) if has_room else None
        state |= situation.state_updates
        if proposal:
            trial = replace(proposal.to_trial(situation), state=State.RUNNING, started=now)
            running[trial.id] = now + trial.budget + overhead
            assert running[trial.id] <= seconds, "the strategy proposed a trial that does not fit"
            history.add_proposal(proposal.candidate, trial, proposal.verdict)
        elif running:
            trial = history.trials[min(running, key=running.__getitem__)]
            now = running.pop(trial.id)
            history.put_trial(finished(replace(trial, ended=now), score(history.candidates[trial.candidate], trial)))
            while verdict := next_ruling(
                history, bool(history.champion_verdict) or strategy.starts_done(situation_now())
            ):
                history.put_verdict(verdict)
        else:
            return history
