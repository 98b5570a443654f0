"""What the surrogate believes of the candidates that have run. It chooses who is tested, and never who wins."""

from nightloop.runs.ledger.records import Candidate
from nightloop.search.proposal import Situation
from nightloop.search.proposers.surrogate import surrogate_of


def believed_best_first(situation: Situation) -> list[Candidate]:
    """The candidates that could be champion, in an order in which a lucky score is tempered by its neighbours'.

    There are none until a candidate has a score, or in a search that has no designs. Nor are there on a ladder, where
    few have a score at the final budget, and the surrogate has had its say in who they are.
    """
    if situation.moves is None or situation.history.leader() is None or situation.config.budget.is_ladder:
        return []
    cache = situation.cache
    # While one round of offers fills many workers, only a new result is worth the time of a new surrogate.
    is_current = cache.offers and cache.beliefs_date == situation.history.finished
    if not is_current:
        best_first = surrogate_of(situation).best_first
        cache.beliefs = [seen.candidate for seen in best_first if seen.candidate and seen.could_win]
        cache.beliefs_date = situation.history.finished
    return cache.beliefs
