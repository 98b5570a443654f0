"""Whether an idea has found its way into the champion: by winning, by being retuned, or as part of a later idea."""

from functools import lru_cache
from pathlib import Path

from nightloop.config.space import same_value
from nightloop.models.distance import coordinate_edits
from nightloop.runs.code.store import Code, Store
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Submission


def is_in_champion(history: History, store: Store, submission: Submission) -> bool:
    champion = history.champion()
    idea = submission.candidate
    if champion is None:
        return False
    if champion.id == idea.id:
        return True
    parent = history.candidates.get(idea.parent or "")
    if parent is None or parent.id == champion.id:
        return False
    if idea.setting_id == parent.setting_id:
        return all(same_value(champion.params.get(name), value) for name, value in submission.own_params.items())
    return idea.setting_id == champion.setting_id or _has_edit(champion, parent, idea, store)


def _has_edit(champion: Candidate, parent: Candidate, idea: Candidate, store: Store) -> bool:
    """Whether the champion has all in which the idea differs from its parent."""
    if champion.code and parent.code and idea.code:
        return _has_lines(champion.code, parent.code, idea.code, store.folder)
    if champion.code or parent.code or idea.code:
        return False
    edited = {edit.field for edit in coordinate_edits(parent.setting, idea.setting)}
    return edited.isdisjoint(edit.field for edit in coordinate_edits(idea.setting, champion.setting))


@lru_cache(maxsize=256)  # the engine writes the brief again every few seconds
def _has_lines(champion: Code, parent: Code, idea: Code, store_folder: Path) -> bool:
    """Whether the champion has every line that the idea added, and none that it removed."""
    store = Store(store_folder)
    before, after, now = (_digests(store, code) for code in (parent, idea, champion))
    edited = [name for name in before.keys() | after.keys() if before.get(name) != after.get(name)]

    def lines_of(digests: dict[str, str]) -> set[tuple[str, bytes]]:
        contents = {name: store.get(digests[name]) for name in edited if name in digests}
        return {(name, line.strip()) for name, content in contents.items() for line in content.splitlines()}

    old_lines, new_lines, present_lines = map(lines_of, (before, after, now))
    added = new_lines - old_lines
    removed = old_lines - new_lines
    return bool(added or removed) and added <= present_lines and removed.isdisjoint(present_lines)


def _digests(store: Store, code: Code) -> dict[str, str]:
    """The digest of each file. A lone file is the same file under any name, as model files often get new ones."""
    digests = {name: row[0] for name, row in store.table(code.snapshot).items()}
    if len(digests) == 1:
        return dict(zip([""], digests.values(), strict=True))
    return digests
