"""How often a language model's trials go through the training text."""

from statistics import fmean

from nightloop.runs.ledger.records import State
from nightloop.runs.views.leaderboard import rung_of
from nightloop.runs.views.read import SearchState


def passes_of(search: SearchState, candidate: str) -> float | None:
    """The tokens that a trial of the candidate reads on average, over those of the training text."""
    training_tokens = search.metadata.training_tokens
    rung = search.history.at(rung_of(search.history, candidate))
    tokens = [trial.tokens for trial in rung.final_trials(candidate) if trial.state is State.DONE]
    if not training_tokens or not tokens:
        return None
    return fmean(tokens) / training_tokens


def describe_passes(passes: float) -> str:
    return f"{format_passes(passes)} passes over the training text"


def format_passes(passes: float) -> str:
    return f"{passes:.2g}" if passes < 1 else f"{passes:,.1f}"
