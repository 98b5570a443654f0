"""A search over one parameter of a script, in memory, whose trials have the scores and metrics that a test gives."""

import math
import random
from collections import deque
from dataclasses import replace

from nightloop.config.loop_yaml import Config
from nightloop.runs.code.store import Code
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role, Ruling, State, Submission
from nightloop.search import strategy
from nightloop.search.design import Design
from nightloop.search.proposal import Situation, candidate_of
from nightloop.search.verdicts.rulings import next_ruling
from nightloop.search.verdicts.submissions import answer
from nightloop.search.walk.moves import Moves

TASK = {"kind": "command", "run": "train {seed}", "metric": "loss", "direction": "minimize"}


class Simulated:
    """`outcome(candidate, trial, luck)` gives a score, or the fields of the finished trial. `luck` is N(0, 1)."""

    def __init__(self, outcome, *, space=None, start=None, tuner="grid", seed=0, budget=None, **task):
        space = space or {"x": {"low": 0, "high": 299}}
        self.config = Config(
            task=TASK | task, space=space, search={"strategy": tuner, "seed": seed}, budget=budget or {}
        )
        self.start = Design(Code(id="start", snapshot=""), start or {"x": 0})
        self.history = History(objective=self.config.objective, final_budget=self.config.budget.final)
        self.agent_is_active = False
        self._moves = Moves(self.config.search.locks, [self.start], context=0, space=self.config.space)
        self._outcome = outcome
        self._state = {}

    def run(self, limit=math.inf, *, stop_at=None, workers=1):
        """Run until the limit, which the search knows, or until `stop_at` trials, or until it has nothing to try."""
        history = self.history
        running = deque()
        while True:
            situation = self.situation(limit)
            while verdict := next_ruling(history, strategy.starts_done(situation)):
                history.put_verdict(verdict)
            has_room = len(running) < workers and len(history.trials) < (stop_at or limit)
            proposal = strategy.propose(situation) if has_room else None
            self._state |= situation.state_updates
            if proposal:
                running.append(proposal.to_trial(situation))
                history.add_proposal(proposal.candidate, running[-1], proposal.verdict)
            elif running:
                history.put_trial(self._finished(running.popleft()))
            else:
                return history

    def submit(self, code, **params):
        history = self.history
        champion = history.champion()
        design = Design(Code(id=code, snapshot=""), params or (champion or self.start).params)
        candidate = candidate_of(self.config, design, code, Role.SUBMIT, champion)
        closed = [verdict for verdict in history.verdicts if verdict.ruling is not Ruling.OPEN]
        submission = Submission(len(history.submissions) + 1, candidate, candidate.id, len(history.trials), len(closed))
        history.submissions.append(submission)
        return submission

    def judge(self, code, **params):
        """Submit some code, and run just until its verdict. Returns the ruling, the reason, and the trials it took."""
        submission = self.submit(code, **params)
        for trials in range(submission.trials_before + 1, submission.trials_before + 60):
            if told := answer(self.run(stop_at=trials), submission):
                return *told, len(self.history.trials) - submission.trials_before
        raise AssertionError("It got no verdict.")

    def roles(self):
        return [trial.proposer for trial in self.history.trials.values()]

    def situation(self, limit=math.inf):
        return Situation(
            config=self.config,
            starts=[("start", self.start)],
            moves=self._moves,
            history=self.history,
            state=self._state,
            horizon=limit,
            agent_is_active=self.agent_is_active,
        )

    def _finished(self, trial):
        luck = random.Random(repr((self.config.search.seed, trial.candidate, trial.seed))).gauss(0, 1)
        outcome = self._outcome(self.history.candidates[trial.candidate], trial, luck)
        fields = outcome if isinstance(outcome, dict) else {"score": outcome}
        return replace(trial, **{"state": State.DONE} | fields)
