"""The `budget` section of loop.yaml."""

from typing import Self

from pydantic import model_validator

from nightloop.config.fields import BadKeyError, Count, Duration, Section
from nightloop.units import format_duration


class Budget(Section):
    """The limits on one trial, and with `trials` and `total` on the whole search. Times are in seconds.

    With `final` or `final_tokens` the search is a *ladder*: trials have budgets of several lengths, called *rungs*.
    A rung is a number of seconds or of tokens, whichever the search counts.
    """

    trial: Duration | None = None
    tokens: Count | None = None
    final: Duration | None = None
    final_tokens: Count | None = None
    grace: Duration = 60.0
    build: Duration = 20.0
    trials: Count | None = None
    total: Duration | None = None

    @property
    def is_timed(self) -> bool:
        return self.trial is not None

    @property
    def short_rung(self) -> float | None:
        """The budget of most trials. A command may have none."""
        return self.tokens or self.trial

    @property
    def final_rung(self) -> float | None:
        """The budget that the champion is for."""
        return self.final_tokens or self.final or self.short_rung

    @property
    def is_ladder(self) -> bool:
        return self.final_rung != self.short_rung

    @property
    def final_key(self) -> str:
        """The key that holds the final budget, or would."""
        return "final" if self.is_timed else "final_tokens"

    def only(self, *, seconds: float | None, tokens: int | None) -> Self:
        """Return a copy that gives every trial that one budget."""
        return self.model_copy(update={"trial": seconds, "tokens": tokens, "final": None, "final_tokens": None})

    def describe(self, rung: float) -> str:
        """A rung with its unit, as in `4m` or `200,000 tokens`."""
        return describe_rung(rung, in_tokens=not self.is_timed)

    def check_final(self) -> None:
        """Raise BadKeyError if the final budget does not go with the short one, which may be a kind's default."""
        if self.final and self.tokens:
            raise BadKeyError(("final",), "it is a time, and these trials count tokens. Write `final_tokens`")
        if self.final_tokens and not self.tokens:
            raise BadKeyError(("final_tokens",), "it goes with `tokens`. Add that, or write `final` and a time")
        if self.final and not self.trial:
            raise BadKeyError(("final",), "the short trials need a budget too. Add one, such as `trial: 1m`")
        if self.short_rung and self.final_rung and self.final_rung < self.short_rung:
            short = self.describe(self.short_rung)
            raise BadKeyError((self.final_key,), f"it is below the {short} of a short trial. Raise it, or remove it")

    @model_validator(mode="after")
    def _require_time_or_tokens(self) -> Self:
        if self.trial and self.tokens:
            raise BadKeyError(("tokens",), "a trial has a time budget or a token budget. Remove trial or tokens")
        return self


def describe_rung(rung: float, *, in_tokens: bool) -> str:
    """A trial's budget with its unit, as in `4m` or `200,000 tokens`."""
    return f"{int(rung):,} tokens" if in_tokens else format_duration(rung)
