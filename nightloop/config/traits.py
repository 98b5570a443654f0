"""What sets one kind of task apart from another, as plain data that any layer may read."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TaskTraits:
    """The properties of a kind of task. Code outside the kind's own folder asks these, and never for the kind."""

    trains_models: bool
    """nightloop itself trains the models, so workers need torch and the defaults depend on the device."""
    counts_tokens: bool
    """Trials report the tokens that they read, and the size of their model."""
    scores_in_bits: bool
    """Scores are bits per byte, so their scale is known beforehand and count baselines stand beside them."""
    has_test_split: bool
    """Some data are held back from the search, for a final score."""
    edits_settings: bool
    """Proposers edit the JSON settings of models. Otherwise they change only the parameters in `space`."""
    snapshots_project: bool
    """A candidate's code is a snapshot of the user's project. Otherwise it is a single model file."""
    budget_is_deadline: bool
    """`budget.trial` only cuts a trial off. Otherwise every trial uses all of its budget."""
    may_ignore_seed: bool
    """A trial may make no use of its seed, so the search has to find out whether scores repeat."""
    seeds_generators: bool = False
    """The user's code is handed its seed, and finds the global generators seeded with it."""
