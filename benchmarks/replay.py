"""A search in memory: the real proposers and verdicts, with scores from a function in place of training."""

import math
from collections import deque
from dataclasses import replace

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import State, Trial
from nightloop.search.proposal import Situation
from nightloop.search.strategy import starts_done
from nightloop.search.verdicts.rulings import next_ruling


def replay(config, starts, moves, propose, score, trials, workers=1, objective=None):
    """Run a search, and yield its history after each result.

    `score(candidate, trial)` gives a trial's score, None or infinity for a failure, or else the finished trial.
    Trials finish in the order in which they began.
    """
    history = History(objective=objective)
    state = {}
    running = deque()
    while True:
        situation = Situation(config=config, starts=starts, moves=moves, history=history, state=state, horizon=trials)
        has_room = len(running) < workers and len(history.trials) < trials
        proposal = propose(situation) if has_room else None
        if proposal:
            trial = proposal.to_trial(situation)
            history.add_proposal(proposal.candidate, trial, proposal.verdict)
            running.append(trial)
        elif running:
            trial = running.popleft()
            history.put_trial(finished(trial, score(history.candidates[trial.candidate], trial)))
            while verdict := next_ruling(history, history.champion_verdict is not None or starts_done(situation)):
                history.put_verdict(verdict)
            yield history
        else:
            return
        state |= situation.state_updates


def finished(trial, score):
    if isinstance(score, Trial):
        return score
    if score is None or math.isinf(score):
        return replace(trial, state=State.FAILED, at_fault=True)
    return replace(trial, state=State.DONE, score=score)
