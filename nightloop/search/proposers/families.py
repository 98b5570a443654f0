"""Families of models, and the turns that keep those behind the leader's alive.

A family is all the settings that mix their tokens in the same ways, such as by attention alone or by an Elman cell.
A few edits may change which family is best, so the first scores must not settle it.
"""

from itertools import islice

from nightloop.models.setting import Setting
from nightloop.runs.ledger.records import Candidate, Role
from nightloop.search.design import Design
from nightloop.search.proposal import Situation

Family = frozenset[str]

TURN_GAPS = (3, 6, 12)
"""The second, the third and the fourth family get a turn once so many candidates in a row were of other families."""
MISSES_PER_GAP = 3
"""A family waits one more such gap for every so many candidates that it has had since its best."""
LEAST_GAP = 2
"""So many candidates come between any two turns, which leaves two thirds of all trials open to every family."""
REMEMBERED = 96
"""Only so many of the latest candidates count. That is also the longest that a family waits."""
RANKS_READ = 1024
"""A family is dead once so many candidates are better than its best."""
BUILT_ON = 4
"""How many of a family's best candidates its turn builds on."""


def family_of(design: Design) -> Family:
    """The types of the design's A slots, cells and lone operations. All code is of one family, which has none."""
    if not isinstance(design.setting, Setting):
        return frozenset()
    return frozenset(item.type for loop in design.setting.loops for item in loop.items if item.spec.slot != "M")


def trailing_family(situation: Situation) -> list[Candidate]:
    """The best candidates of the family whose turn it is, or none if the turn is open to all."""
    if not situation.history.traits.edits_settings:
        return []
    trailing = dict(islice(_best_by_family(situation).items(), 1, 1 + len(TURN_GAPS)))
    newest_first = reversed(situation.history.candidates.values())
    latest = list(islice((candidate for candidate in newest_first if candidate.proposer != Role.START), REMEMBERED))
    families = [_family(situation, candidate) for candidate in latest]
    if trailing.keys() & families[:LEAST_GAP]:
        return []

    for (family, best), gap in zip(trailing.items(), TURN_GAPS, strict=False):
        since_its_best = latest.index(best[0]) if best[0] in latest else len(latest)
        misses = families[:since_its_best].count(family)
        waited = families.index(family) if family in families else len(families)
        if waited >= min(gap * (1 + misses // MISSES_PER_GAP), REMEMBERED):
            return best
    return []


def _best_by_family(situation: Situation) -> dict[Family, list[Candidate]]:
    """Each family's best candidates. The leader's family comes first, and the others follow by their best."""
    by_family: dict[Family, list[Candidate]] = {}
    for candidate in situation.history.ranked(top=RANKS_READ):
        members = by_family.setdefault(_family(situation, candidate), [])
        if len(members) < BUILT_ON:
            members.append(candidate)
    return by_family


def _family(situation: Situation, candidate: Candidate) -> Family:
    return family_of(situation.moves.design(candidate))
