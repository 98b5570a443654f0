"""Which rung is due the next trial: one that is behind its share of the time, or one whose last call has come."""

from nightloop.search.ladder.night import Night

FINALISTS = 2
"""So many candidates climb to the final rung at the last call, just before the closing."""
NIGHT_PER_FINALIST = 2.5
"""A night has the time of at least so many final trials for each of those."""
RIVALS = 2
"""At the last call, each rung gets so many trials for each one at the rung above."""


def due_rungs(night: Night) -> list[float]:
    """The higher rungs that are due a trial, highest first."""
    last_call = _last_call(night)
    if last_call:
        return [rung for rung in reversed(night.rungs[1:]) if rung <= last_call]
    return [rung for rung in reversed(night.rungs[1:]) if _is_behind(night, rung)]


def _is_behind(night: Night, rung: float) -> bool:
    """Whether a rung stays within its share even with one more trial."""
    earned = night.spent[night.short] * night.plan.share(rung) / night.plan.share(night.short)
    return night.spent[rung] + night.cost(rung) <= earned


def _last_call(night: Night) -> float | None:
    """The rung whose last trials have to run now, so that the latest finds still reach the final rung in time."""
    finals = night.reserve + max(_last_trials(night, night.final), night.plan.round)
    before_them = [night.short]
    for rung in reversed(night.rungs[1:]):
        if rung != night.final:
            before_them += [rung] * _last_trials(night, rung)
        if night.finals_left(after=before_them) < finals:
            return rung
    return None


def _last_trials(night: Night, rung: float) -> int:
    finalists = int(max(1, min(FINALISTS, night.plan.length / NIGHT_PER_FINALIST)))
    return finalists * RIVALS ** night.rungs[::-1].index(rung)
