"""Converts between records and the rows of the ledger's tables. A record's field names are its table's columns."""

import json
import sqlite3
from dataclasses import asdict
from typing import Any

from nightloop.runs.ledger.records import Candidate, ImportedTrial, Ruling, State, Submission, Trial, Verdict

Row = dict[str, Any]


def from_json(text: str) -> Any:
    """Decode a column that holds JSON. If it holds anything else, the file is damaged."""
    try:
        return json.loads(text)
    except (ValueError, TypeError):
        raise sqlite3.DatabaseError("a record is garbled") from None


def candidate_to_row(candidate: Candidate) -> Row:
    return vars(candidate) | {"setting": json.dumps(candidate.setting), "params": json.dumps(candidate.params)}


def candidate_from_row(row: Row) -> Candidate:
    decoded: Row = {"setting": from_json(row["setting"]), "params": from_json(row["params"])}
    return Candidate(**(row | decoded))


def trial_to_row(trial: Trial) -> Row:
    return vars(trial) | {"hardware": json.dumps(trial.hardware), "metrics": json.dumps(trial.metrics)}


def trial_from_row(row: Row) -> Trial:
    decoded: Row = {
        "state": State(row["state"]),
        "at_fault": bool(row["at_fault"]),
        "hardware": from_json(row["hardware"]),
        "starved": bool(row["starved"]),
        "metrics": from_json(row["metrics"]),
    }
    return Trial(**(row | decoded))


def verdict_to_row(verdict: Verdict) -> Row:
    return vars(verdict) | {"seeds": json.dumps(verdict.seeds)}


def verdict_from_row(row: Row) -> Verdict:
    decoded: Row = {"seeds": tuple(from_json(row["seeds"])), "ruling": Ruling(row["ruling"]), "void": bool(row["void"])}
    return Verdict(**(row | decoded))


def candidate_to_json(candidate: Candidate) -> str:
    """A submission's candidate is stored inside it, since it enters its own table only with its first trial."""
    return json.dumps(asdict(candidate))


def submission_to_row(submission: Submission) -> Row:
    encoded = {"candidate": candidate_to_json(submission.candidate), "own_params": json.dumps(submission.own_params)}
    return vars(submission) | encoded


def submission_from_row(row: Row) -> Submission:
    decoded: Row = {"candidate": Candidate(**from_json(row["candidate"])), "own_params": from_json(row["own_params"])}
    return Submission(**(row | decoded))


def imported_to_row(trial: ImportedTrial) -> Row:
    return vars(trial) | {"params": json.dumps(trial.params), "metrics": json.dumps(trial.metrics)}


def imported_from_row(row: Row) -> ImportedTrial:
    decoded: Row = {"params": from_json(row["params"]), "metrics": from_json(row["metrics"])}
    return ImportedTrial(**(row | decoded))
