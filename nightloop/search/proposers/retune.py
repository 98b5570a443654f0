"""A few steps in the parameters of one setting or piece of code, to see whether its optimum lies elsewhere.

The surrogate would keep to the optimum that it knows from other code. So the steps are fixed, and the surrogate only
says which parameter matters most: that is where a shifted optimum costs the most.
"""

from collections.abc import Iterator

from nightloop.config.recipe import Value
from nightloop.config.space import Choices, Range, is_number, same_value
from nightloop.runs.ledger.records import Candidate
from nightloop.search.design import Design
from nightloop.search.proposal import Proposal, Situation, proposal_of
from nightloop.search.proposers.offers import Offer, rate
from nightloop.search.proposers.surrogate import surrogate_of

RETUNE = "retune"
"""The name of this proposer."""
STEPS_IN_A_RANGE = 5


def retune(situation: Situation, parent: Candidate) -> Proposal | None:
    """The likelier untried step from `parent`, in the number that matters most of those that have one."""
    steps_by_parameter = [list(_untried_steps(situation, parent, name)) for name in situation.config.space]
    if not any(steps_by_parameter):
        return None
    surrogate = surrogate_of(situation)
    likelier_steps = [
        max(rate(surrogate, steps), key=lambda rated: rated.rating) for steps in steps_by_parameter if steps
    ]
    # The more a parameter matters, the less the surrogate expects of any step away from its optimum.
    offer = min(likelier_steps, key=lambda rated: rated.rating).offer
    return proposal_of(situation, offer.design, RETUNE, parent, offer.describe(situation.moves))


def _untried_steps(situation: Situation, parent: Candidate, name: str) -> Iterator[Offer]:
    setting = situation.moves.design(parent).setting
    for value in _neighbours(situation.config.space[name], parent.params.get(name)):
        design = Design(setting, situation.within_space({**parent.params, name: value}))
        if design.id not in situation.history.candidates:
            yield Offer(design=design, proposer=RETUNE, parent=parent)


def _neighbours(dimension: Range | Choices, value: Value) -> list[Value]:
    """The numbers that are a fifth of the way down and up from `value`, or at least the next ones."""
    numbers = sorted(filter(is_number, dimension.domain))
    if not numbers or not is_number(value):
        return []
    place = min(range(len(numbers)), key=lambda index: abs(numbers[index] - value))
    stride = max(1, len(numbers) // STEPS_IN_A_RANGE)
    lower = numbers[max(place - stride, 0)]
    higher = numbers[min(place + stride, len(numbers) - 1)]
    return [number for number in (lower, higher) if not same_value(number, value)]
