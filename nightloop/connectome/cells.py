"""What the tables of neurons say: transmitters, the mushroom body's cells, and the ports."""

from collections.abc import Callable, Iterator
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa

from nightloop.connectome.graph import NO_ROLE, ROLES, Array
from nightloop.connectome.tables import Table
from nightloop.connectome.values import Ids, as_text, is_blank
from nightloop.errors import InputError
from nightloop.text import key_of

IDS = ("id", "root_id", "pt_root_id", "bodyId", "body", "neuron_id", "neuron", "left_id", "right_id")
TRANSMITTERS = ("sign", "consensus_nt", "nt", "nt_type", "transmitter", "neurotransmitter", "top_nt", "predicted_nt")
"""Best first: raw predictions are reported to call nearly all Kenyon cells dopaminergic, which would mute them."""
EDGE_TRANSMITTERS = (*TRANSMITTERS, "Excitatory")
LABELS = (
    "class",
    "cell_class",
    "subclass",
    "cell_sub_class",
    "superclass",
    "type",
    "cell_type",
    "primary_type",
    "instance",
    "flywireType",
    "hemibrainType",
)
"""The columns that may give a cell's role in the mushroom body."""
SIGNS = {
    **dict.fromkeys(("acetylcholine", "ach", "cholinergic", "excitatory", "1", "+1", "1.0"), 1),
    **dict.fromkeys(("gaba", "glutamate", "glut", "glu", "histamine", "his", "-1", "-1.0"), -1),
    **dict.fromkeys(("gabaergic", "glutamatergic", "histaminergic", "inhibitory"), -1),
    **dict.fromkeys(("dopaminergic", "serotonergic", "5-ht", "5ht", "octopaminergic", "modulatory"), 0),
    **dict.fromkeys(("dopamine", "da", "serotonin", "ser", "octopamine", "oct", "tyramine", "tyr", "0", "0.0"), 0),
}
_SENSES = ("vnc_sensory", "cb_sensory", "ol_sensory", "sensory_ascending", "sensory_descending")
_MOTOR = ("descending_neuron", "vnc_motor", "cb_motor", "vnc_efferent", "cb_efferent")
INPUTS = {"superclass": {*_SENSES, *(f"{name}_tbc" for name in _SENSES)}, "flow": {"afferent"}, "celltype": {"sensory"}}
OUTPUTS = {
    "superclass": {*_MOTOR, "efferent_ascending", "efferent_descending"},
    "flow": {"efferent"},
    "celltype": {"dn-vnc", "dn-sez", "rgn"},
}
LARVAL_STAND_IN = {"ln": -1, "mbin": 0}
"""The larva's release has no transmitters, so we assume these signs by cell type, and +1 for all others."""
SLIP_SIMILARITY = 0.75


def each_label(column: Any, rule: Callable[[str], Any], dtype: Any = bool) -> Array:
    """Return what `rule` gives for each row's label in lower case. It is asked once for each distinct label."""
    coded = as_text(column).dictionary_encode()
    results = np.array([rule(text.lower()) for text in coded.dictionary.to_pylist()], dtype)
    return results[coded.indices.to_numpy()]


def signs_of(column: Any) -> Array:
    """Return the sign of each row's transmitter, or NaN where it is unclear or missing."""
    return each_label(column, _sign_of, np.float16)


def _sign_of(label: str) -> float:
    name = label.replace("−", "-")
    if name in SIGNS:
        return SIGNS[name]
    # Taken as unknown, a slip of the pen would turn an inhibitory cell into an excitatory one.
    if near := get_close_matches(name[:40], SIGNS, n=1, cutoff=SLIP_SIMILARITY):
        raise InputError(f"{label[:40]!r} is no transmitter. Did you mean {near[0]}? Mend it, or write unknown.")
    return np.nan


def role_of(label: str) -> int:
    """Return the index in ROLES of the role that a class or type stands for."""
    if label in ("apl", "anterior_paired_lateral"):
        return ROLES.index("APL")
    if label.startswith("mbon"):
        return ROLES.index("MBON")
    if label == "kenyon_cell" or label.startswith("kc"):
        return ROLES.index("KC")
    if label.endswith("pn") and not label.startswith("sez"):
        return ROLES.index("PN")
    return NO_ROLE


def neuron_batches(table: Table, ids: Ids) -> Iterator[tuple[Array, Any]]:
    """Yield neurons' ids with their rows. The larva's rows are pairs of cells, with an id for each side."""
    sides = list(filter(None, [table.column("left_id"), table.column("right_id")]))
    id_columns = sides or list(filter(None, [table.column(*IDS)]))
    if not id_columns:
        return
    describing = filter(None, map(table.column, (*TRANSMITTERS, *LABELS, *INPUTS, "additional_annotations")))
    for batch in table.batches([*id_columns, *describing]):
        for name in id_columns:
            is_absent = is_blank(batch[name])
            if sides:
                is_absent = is_absent | each_label(batch[name], lambda label: label == "no pair")
            present = batch.filter(pa.array(~is_absent))
            yield ids.read(present[name], f"{table.name}, column {name}"), present


class Cells:
    """What the tables have said so far of the neurons `ids`, which are sorted."""

    def __init__(self, ids: Array) -> None:
        self.ids = ids
        self.role = np.zeros(len(ids), np.int8)
        self.inputs = np.zeros(len(ids), bool)
        self.outputs = np.zeros(len(ids), bool)
        self._assumed_signs = np.full(len(ids), np.nan)
        self._signs_by_column: dict[str, Array] = {}

    def learn(self, ids: Array, batch: Any) -> None:
        """Take in a batch of a table's rows. Those of neurons that are not ours are passed over."""
        is_ours = np.isin(ids, self.ids)
        places = self.ids.searchsorted(ids[is_ours])
        batch = batch.filter(pa.array(is_ours))
        columns = {key_of(name): batch[name] for name in batch.schema.names}

        for key in columns.keys() & set(map(key_of, LABELS)):
            # A cell with labels of two roles takes the later in ROLES.
            np.maximum.at(self.role, places, each_label(columns[key], role_of, np.int8))
        for is_port, labels_by_column in ((self.inputs, INPUTS), (self.outputs, OUTPUTS)):
            for key in columns.keys() & labels_by_column.keys():
                has_label = each_label(columns[key], labels_by_column[key].__contains__)
                is_port[places[has_label]] = True
        transmitter = next((name for name in TRANSMITTERS if key_of(name) in columns), None)
        if transmitter:
            signs = self._signs_by_column.setdefault(transmitter, np.full(len(self.ids), np.nan))
            signs[places] = signs_of(columns[key_of(transmitter)])
        if {"celltype", "additionalannotations"} <= columns.keys():
            self._learn_larval(places, columns["celltype"], columns["additionalannotations"])

    def signs(self, by_edges: Array | None) -> tuple[Array, str]:
        """Return the signs from the best source that knows any, and the words for that source."""
        known = self._signs_by_column
        sources = {f"the neurons' {name}": known[name] for name in TRANSMITTERS if name in known}
        if by_edges is not None:
            sources["the edges' transmitters"] = by_edges
        for source, signs in sources.items():
            unknown = int(np.isnan(signs).sum())
            if unknown < len(signs):
                caveat = f", with {unknown:,} unknown taken as +1" if unknown else ""
                return _unknown_as_excitatory(signs), f"from {source}{caveat}"
        if np.isnan(self._assumed_signs).all():
            return _unknown_as_excitatory(self._assumed_signs), "assumed: all +1"
        return _unknown_as_excitatory(self._assumed_signs), "assumed: LN -1, MBIN 0, all others +1"

    def _learn_larval(self, places: Array, cell_types: Any, annotations: Any) -> None:
        is_apl = each_label(annotations, lambda label: label == "apl")
        self.role[places[is_apl]] = ROLES.index("APL")
        self._assumed_signs[places] = each_label(cell_types, lambda label: LARVAL_STAND_IN.get(label, 1), float)


def _unknown_as_excitatory(signs: Array) -> Array:
    return np.nan_to_num(signs, nan=1).astype(np.int8)
