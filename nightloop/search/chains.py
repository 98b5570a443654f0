"""The walk as a proposer. A chain advances through known candidates, and stops where it needs a trial."""

import math
from dataclasses import asdict, dataclass, replace

from nightloop.models.parse import parse
from nightloop.runs.records import Candidate, candidate_id
from nightloop.search.edits import domains_around
from nightloop.search.kernel import Kernel, acceptance
from nightloop.search.proposal import Proposal, Situation, best_of_each_setting, new_candidate

EPOCH_TRIALS = 4
"""Under `auto`, a chain gives way after this many trials to one that starts from the leader and its recipe."""
PATIENCE = 300
"""A chain that meets nothing new in this many steps has ended."""
RESTARTS = 8


@dataclass(frozen=True)
class Chain:
    """Stands just before step `step`. Its draws depend only on `number` and `step`, so it can be replayed."""

    number: int
    origin: str
    current: str
    step: int = 0
    group: str | None = None
    steps_left: int = 0
    """In the present mode: 0 means that the next step draws a new one."""
    trials: int = 0


def walk(situation: Situation) -> Proposal | None:
    """Advance the first chain that is not waiting. If all are, start one, so that every worker has a trial."""
    history, in_epochs = situation.history, situation.config.search.strategy == "auto"
    waiting: list[Chain] = []
    unvisited = [Chain(**chain) for chain in situation.saved.get("chains", [])]
    started = situation.saved.get("chains_started", 0)
    ended: set[str] = set()
    origins = best_of_each_setting(history)
    if not in_epochs:
        origins.sort(key=lambda origin: origin.parent is not None)  # independent chains: the start candidates first
    while len(ended) < RESTARTS or unvisited:
        if unvisited:
            chain = unvisited.pop(0)
        else:
            taken = ended | {history.candidates[other.origin].setting_id for other in waiting}
            origin = next((best for best in origins if best.setting_id not in taken), None)
            if origin is None:
                break
            chain = Chain(started, origin.id, origin.id)
            started += 1
        advanced = _advance(chain, situation)
        if advanced is None:
            ended.add(history.candidates[chain.origin].setting_id)
            continue
        chain, needed = advanced
        if needed.id in history.candidates:
            waiting.append(chain)
            continue
        chain = replace(chain, trials=chain.trials + 1)
        going_on = [] if in_epochs and chain.trials >= EPOCH_TRIALS else [chain]
        chains = [asdict(each) for each in waiting + going_on + unvisited]
        return Proposal(needed, "mcmc", {"chains": chains, "chains_started": started})
    return None


def _advance(chain: Chain, situation: Situation) -> tuple[Chain, Candidate] | None:
    """The chain at the first step whose proposal has no result yet, and that proposal."""
    history, config = situation.history, situation.config
    kernel = Kernel(config.search, config.task.context, domains_around(parse(history.candidates[chain.origin].setting)))
    for _ in range(PATIENCE):
        rng = situation.rng("chain", chain.number, chain.step)
        group, steps_left = chain.group, chain.steps_left
        if steps_left == 0:
            modes = kernel.modes()
            [group] = rng.choices(list(modes), list(modes.values()))
            steps_left = config.search.locks.inner_steps if group else 1
        here = history.candidates[chain.current]
        setting, current = parse(here.setting), here.id
        if moves := kernel.moves(setting, group):
            [move] = rng.choices(moves, [move.probability for move in moves])
            proposed = kernel.apply(setting, move)
            # A move with no way back would be rejected whatever its score, so it costs no trial.
            if proposed and proposed != setting and (ratio := kernel.hastings_ratio(setting, proposed, move, group)):
                there = candidate_id(proposed.id, here.params)
                score = _first_score(situation, there)
                if score is None:
                    edit = move.site.describe(move.value)
                    return chain, new_candidate(situation, proposed, here.params, "mcmc", here, edit)
                energy_now = kernel.energy(setting, history.scores(here.id)[0])
                if rng.random() < acceptance(energy_now, kernel.energy(proposed, score), ratio):
                    current = there
        chain = replace(chain, current=current, step=chain.step + 1, group=group, steps_left=steps_left - 1)
    return None


def _first_score(situation: Situation, candidate: str) -> float | None:
    """Later seeds are left out, because an energy must not change under the chain. A failure is infinite."""
    trials = situation.history.trials_of(candidate)
    if not trials or not trials[0].state.finished:
        return None
    return math.inf if trials[0].score is None else trials[0].score
