"""Which of a source's columns holds a parameter or a metric, under the names that other tools give them."""

from collections.abc import Iterable, Mapping, Sequence

from nightloop.config.recipe import PREFIX
from nightloop.errors import InputError
from nightloop.text import key_of

PARAM_PREFIXES = ("params.", "params_", "param_", "config.", "config/")
METRIC_PREFIXES = ("metrics.", "summary.", "user_attrs_", "values_", "value_")
SCORE_COLUMNS = ("value", "score")
"""Optuna's name for the score, and ours."""
STATE_COLUMNS = ("state", "status")
COLUMNS_NAMED = 30


def param_column(name: str, columns: Sequence[str], renamed: Mapping[str, str]) -> str | None:
    """Return the column of a parameter. `renamed` has the source's own name for some of ours."""
    names = [renamed[name]] if name in renamed else [name, name.removeprefix(PREFIX)]
    return first_column(_spellings(PARAM_PREFIXES, names), columns)


def metric_column(name: str, columns: Sequence[str]) -> str | None:
    return first_column(_spellings(METRIC_PREFIXES, [name]), columns)


def first_column(spellings: Sequence[str], columns: Sequence[str]) -> str | None:
    """Return the first spelling that is a column or, failing that, one but for its letter case and punctuation."""
    exact = (spelling for spelling in spellings if spelling in columns)
    alike = (column for spelling in spellings for column in columns if key_of(column) == key_of(spelling))
    return next(exact, None) or next(alike, None)


def names_after(prefixes: Iterable[str], columns: Iterable[str]) -> dict[str, str]:
    """Return the columns that have one of the prefixes, by the rest of their name."""
    return {
        column[len(prefix) :]: column for column in columns for prefix in prefixes if column.lower().startswith(prefix)
    }


def possible_headers(params: Iterable[str], metrics: Iterable[str]) -> list[str]:
    """Return the names by which a table's header is told from a title above it."""
    short_names = [spelling for name in params for spelling in (name, name.removeprefix(PREFIX))]
    named = _spellings(PARAM_PREFIXES, short_names) + _spellings(METRIC_PREFIXES, list(metrics))
    return [*named, *SCORE_COLUMNS, *STATE_COLUMNS, "config", "summary"]


def what_it_has(columns: Sequence[str]) -> str:
    return f"It has {', '.join(column[:60] for column in columns[:COLUMNS_NAMED]) or 'no columns'}."


def no_parameters(source: str, columns: Sequence[str]) -> InputError:
    mend = "Say which is which with --param OURS=THEIRS."
    return InputError(f"{source} has none of the parameters in `space`. {what_it_has(columns)} {mend}")


def _spellings(prefixes: Iterable[str], names: Sequence[str]) -> list[str]:
    """A bare name comes last, as a tool may have a column of its own by that name."""
    return [prefix + name for prefix in (*prefixes, "") for name in names]
