"""Notices when the loop is on, but gets nowhere."""

from nightloop.hooks import rounds
from nightloop.runs.switch import Switch

FAILURES = 3
"""The engine or the agent is stuck after so many failures in a row."""


class StuckWatch:
    """Gives each cause once. An agent's is given again only after it has submitted something."""

    def __init__(self) -> None:
        self._given: set[tuple[str, int]] = set()

    def new_cause(self, switch: Switch, engine_failures: int) -> str | None:
        cause = _cause(switch, engine_failures)
        if cause is None or (cause, switch.submissions) in self._given:
            return None
        self._given.add((cause, switch.submissions))
        return cause


def _cause(switch: Switch, engine_failures: int) -> str | None:
    if engine_failures >= FAILURES:
        return f"The engine has ended {FAILURES} times in a row. See `nightloop logs`."
    if switch.failures >= FAILURES:
        return f"The agent has failed {FAILURES} times in a row. See `nightloop logs`."
    if switch.barren >= rounds.BARREN_ROUNDS and _round_was_barren(switch):
        return f"The agent has submitted nothing in {rounds.BARREN_ROUNDS} rounds. `nightloop resume` wakes it."
    return None


def _round_was_barren(switch: Switch) -> bool:
    """Whether the latest round is over, and brought no submission."""
    is_over = switch.hook_released > switch.round_began
    if switch.headless and not rounds.owner_shows_life(switch):
        is_over = not switch.token
    return is_over and rounds.count_submissions(switch.ledger)[0] == switch.submissions
