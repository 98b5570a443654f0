"""From a source's records to imported trials, in the names and values of this search's space."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from nightloop.config.constraints import LONGEST_METRIC_NAME, MOST_METRICS
from nightloop.config.loop_yaml import Config
from nightloop.config.overrides import read_value, value_in
from nightloop.config.recipe import Value
from nightloop.config.space import Choices, Range, is_number, starting_params, value_key
from nightloop.errors import InputError
from nightloop.orchestrator.commands.importing.columns import (
    METRIC_PREFIXES,
    PARAM_PREFIXES,
    SCORE_COLUMNS,
    first_column,
    metric_column,
    names_after,
    no_parameters,
    param_column,
    what_it_has,
)
from nightloop.orchestrator.commands.importing.source import Record, Source
from nightloop.runs.ledger.records import ImportedTrial

_KEY_DIGITS = 24
_FAILED = {"fail", "failed", "error"}
_UNFINISHED = {"running", "waiting", "queued", "pending", "scheduled", "killed", "crashed", "preempted", "preempting"}
"""W&B says `crashed` of a run whose machine fell silent, which tells nothing of its parameters."""
_NO_VALUE = {"-", "n/a", "na", "#n/a", "none", "null"}


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What the user has said of a source, where its names do not tell."""

    study: str | None = None
    metric: str | None = None
    """The source's name for the score."""
    negate: bool = False
    """Whether that is the negative of ours."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The source's name for a parameter, by ours."""


class _LeftOutError(Exception):
    """A trial is not to be imported. The message is the reason."""


class Conversion:
    """A source's trials as this search can use them, and an account of what was left out or assumed."""

    def __init__(self, source: Source, config: Config, choice: Choice) -> None:
        self._source = source
        self._config = config
        self._choice = choice
        self._starting = starting_params(config.space, config.usual_params)
        self._param_columns = param_columns(source, config, choice)
        self._require_the_parameters()
        self.score_column = self._find_score_column()
        self._require_the_same_direction()
        self._metric_columns = self._find_metric_columns()

        self.trials: list[ImportedTrial] = []
        self.left_out = Counter(source.left_out)
        self._occurrences: Counter[str] = Counter()
        for record in source.records:
            try:
                self.trials.append(self._convert(record))
            except _LeftOutError as reason:
                self.left_out[str(reason)] += 1

    @property
    def assumed(self) -> dict[str, Value]:
        """The parameters that the source lacks, each with the value that its trials are taken to have had."""
        space = self._config.space
        lacking = [name for name in space if name not in self._param_columns and len(space[name].domain) > 1]
        return {name: self._starting.get(name, space[name].first) for name in lacking}

    @property
    def ignored(self) -> list[str]:
        """The parameters that varied in the source, and that the space lacks."""
        theirs = names_after(PARAM_PREFIXES, self._source.columns)
        unused = {name: column for name, column in theirs.items() if column not in self._param_columns.values()}
        records = self._source.records
        return [
            name for name, column in unused.items() if len({repr(record.cells.get(column)) for record in records}) > 1
        ]

    # The columns

    def _require_the_parameters(self) -> None:
        for name, theirs in self._choice.renamed.items():
            if name not in self._param_columns:
                raise InputError(f"{self._source.name} has no {theirs[:80]}. {what_it_has(self._source.columns)}")
        if not self._param_columns:
            raise no_parameters(self._source.name, self._source.columns)

    def _find_score_column(self) -> str:
        source = self._source
        columns = [column for column in source.columns if column not in self._param_columns.values()]
        wanted = self._choice.metric or self._config.objective.metric
        column = metric_column(wanted, columns)
        if column is None and self._choice.metric is None:
            is_single_objective = len(source.maximizes) == 1
            column = next(iter(source.maximizes)) if is_single_objective else first_column(SCORE_COLUMNS, columns)
        if column is None:
            raise InputError(
                f"{source.name} has no {wanted[:80]}. {what_it_has(columns)} Name the score with --metric."
            )
        return column

    def _require_the_same_direction(self) -> None:
        they_maximize = self._source.maximizes.get(self.score_column)
        if they_maximize is None:
            return
        is_opposite = they_maximize != self._config.objective.maximize
        theirs = f"{self._source.name} {'maximized' if they_maximize else 'minimized'} its score"
        if is_opposite and not self._choice.negate:
            raise InputError(f"{theirs}, and this search has the other direction. If it is minus ours, add --negate.")
        if self._choice.negate and not is_opposite:
            raise InputError(f"{theirs}, as this search does. Leave --negate out.")

    def _find_metric_columns(self) -> dict[str, str]:
        """Return the column of each other metric: of those with a constraint, and of those that are marked as one."""
        columns = [column for column in self._source.columns if column != self.score_column]
        constrained = [constraint.metric for constraint in self._config.objective.constraints]
        found = {name: column for name in constrained if (column := metric_column(name, columns))}
        for name, column in names_after(METRIC_PREFIXES, columns).items():
            if len(found) < MOST_METRICS and len(name) <= LONGEST_METRIC_NAME and column not in found.values():
                found.setdefault(name, column)
        return found

    # One trial

    def _convert(self, record: Record) -> ImportedTrial:
        score = self._score_of(record)
        params = self._params_of(record)
        values = {name: read_value(record.cells.get(column)) for name, column in self._metric_columns.items()}
        metrics = {name: float(value) for name, value in values.items() if _is_finite(value)}

        # The key is the same in whatever file a trial comes, and differs between two that came out equal.
        content = value_key([{name: params[name] for name in params if name in self._param_columns}, score])
        self._occurrences[content] += 1
        key = hashlib.sha256(f"{content} {self._occurrences[content]}".encode()).hexdigest()[:_KEY_DIGITS]
        return ImportedTrial(key=key, source=self._source.name, params=params, score=score, metrics=metrics)

    def _score_of(self, record: Record) -> float | None:
        """Return a trial's score, or None if it failed."""
        state = record.state.lower().removeprefix("trialstate.")
        if state in _FAILED:
            return None
        if state == "pruned":  # its last value is no final score
            raise _LeftOutError("pruned")
        if state in _UNFINISHED:
            raise _LeftOutError("unfinished")
        cell = record.cells.get(self.score_column)
        if cell is None or str(cell).lower() in _NO_VALUE:
            raise _LeftOutError("without a score")
        try:
            score = float(cell)
        except (TypeError, ValueError, OverflowError):
            where = f"{self._source.name} has {str(cell)[:40]!r} for {self.score_column}"
            raise InputError(f"{where}, which is no plain number. Write it as in 1234.5, or leave it empty.") from None
        if not math.isfinite(score):
            return None
        return -score if self._choice.negate else score

    def _params_of(self, record: Record) -> dict[str, Value]:
        params = dict(self._config.usual_params)
        for name, dimension in self._config.space.items():
            if not dimension.applies(params):
                continue
            if name in self._param_columns:
                params[name] = self._value_of(name, dimension, record.cells.get(self._param_columns[name]))
            else:
                params[name] = self._starting.get(name, dimension.first)
        return params

    def _value_of(self, name: str, dimension: Range | Choices, cell: Value) -> Value:
        """Return the dimension's value for a cell. An empty one is how a table has None."""
        value = read_value(cell)
        if isinstance(dimension, Range) and _is_finite(value) and dimension.low <= value <= dimension.high:
            return dimension.nearest(value)
        try:
            return value_in(dimension, cell)
        except ValueError:
            if cell is None or str(cell).lower() in _NO_VALUE | {"nan"}:
                raise _LeftOutError(f"without {name}") from None
            if isinstance(dimension, Range) and isinstance(value, str) and value[:1].isdigit():
                where = f"{self._source.name} has {value[:40]!r} for {name}"
                raise InputError(f"{where}, which is no plain number. Write it as in 1234.5.") from None
            raise _LeftOutError(f"with {name} outside the space") from None


def param_columns(source: Source, config: Config, choice: Choice) -> dict[str, str]:
    """Return the column of each of the space's parameters that the source has."""
    found = {name: param_column(name, source.columns, choice.renamed) for name in config.space}
    return {name: column for name, column in found.items() if column}


def _is_finite(value: Value) -> bool:
    return is_number(value) and abs(value) < 1e300
