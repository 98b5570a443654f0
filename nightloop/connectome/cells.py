"""What the tables of neurons say: transmitters, the mushroom body's cells, and the ports."""

from collections.abc import Callable, Iterator
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa

from nightloop.connectome.graph import ROLES, Array
from nightloop.connectome.tables import Table, key_of
from nightloop.connectome.values import Ids, as_text, is_blank
from nightloop.errors import InputError

IDS = ("id", "root_id", "pt_root_id", "bodyId", "body", "neuron_id", "neuron", "left_id", "right_id")
TRANSMITTERS = ("sign", "consensus_nt", "nt", "nt_type", "transmitter", "neurotransmitter", "top_nt", "predicted_nt")
"""Best first: raw predictions are reported to call nearly all Kenyon cells dopaminergic, which would mute them."""
EDGE_TRANSMITTERS = (*TRANSMITTERS, "Excitatory")
LABELS = ["class", "cell_class", "subclass", "cell_sub_class", "superclass", "type", "cell_type", "primary_type"]
LABELS += ["instance", "flywireType", "hemibrainType"]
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


def each_label(column: Any, rule: Callable[[str], Any], kind: Any = bool) -> Array:
    coded = as_text(column).dictionary_encode()
    return np.array([rule(text.lower()) for text in coded.dictionary.to_pylist()], kind)[coded.indices.to_numpy()]


def signs_of(column: Any) -> Array:
    """NaN where the transmitter is unclear or missing."""
    return each_label(column, _sign_of, np.float16)


def _sign_of(label: str) -> float:
    """A slip of the pen would otherwise turn an inhibitory cell into an excitatory one."""
    if (name := label.replace("−", "-")) not in SIGNS and (near := get_close_matches(name[:40], SIGNS, 1, cutoff=0.75)):
        raise InputError(f"{label[:40]!r} is no transmitter. Did you mean {near[0]}? Mend it, or write unknown.")
    return SIGNS.get(name, np.nan)


def role_of(label: str) -> int:
    """A cell with labels of two roles takes the later in ROLES."""
    if label in ("apl", "anterior_paired_lateral"):
        return ROLES.index("APL")
    if label.startswith("mbon"):
        return ROLES.index("MBON")
    if label == "kenyon_cell" or label.startswith("kc"):
        return ROLES.index("KC")
    return ROLES.index("PN") * (label.endswith("pn") and not label.startswith("sez"))


def neuron_batches(table: Table, ids: Ids) -> Iterator[tuple[Array, Any]]:
    """Ids with their rows. The larva's rows are pairs of cells, with an id on each side."""
    sides = [name for name in (table.column("left_id"), table.column("right_id")) if name]
    id_columns = sides or [name for name in [table.column(*IDS)] if name]
    useful = map(table.column, (*TRANSMITTERS, *LABELS, *INPUTS, "additional_annotations"))
    for batch in table.batches([*id_columns, *filter(None, useful)]) if id_columns else ():
        for name in id_columns:
            absent = is_blank(batch[name]) | (each_label(batch[name], "no pair".__eq__) if sides else False)
            own = batch.filter(pa.array(~absent))
            yield ids.read(own[name], f"{table.name}, column {name}"), own


class Cells:
    """The neurons `ids`, which are sorted, as the tables describe them."""

    def __init__(self, ids: Array) -> None:
        self.ids, self.role = ids, np.zeros(len(ids), np.int8)
        self.inputs, self.outputs = np.zeros(len(ids), bool), np.zeros(len(ids), bool)
        self._stand_in, self._signs = np.full(len(ids), np.nan), dict[str, Array]()

    def learn(self, ids: Array, batch: Any) -> None:
        present = np.isin(ids, self.ids)
        places, batch = self.ids.searchsorted(ids[present]), batch.filter(pa.array(present))
        columns = {key_of(name): batch[name] for name in batch.schema.names}
        for key in columns.keys() & set(map(key_of, LABELS)):
            np.maximum.at(self.role, places, each_label(columns[key], role_of, np.int8))
        for mask, marks in ((self.inputs, INPUTS), (self.outputs, OUTPUTS)):
            for key in columns.keys() & marks.keys():
                mask[places[each_label(columns[key], marks[key].__contains__)]] = True
        if name := next((name for name in TRANSMITTERS if key_of(name) in columns), None):
            self._signs.setdefault(name, np.full(len(self.ids), np.nan))[places] = signs_of(columns[key_of(name)])
        if {"celltype", "additionalannotations"} <= columns.keys():  # the larva's
            self.role[places[each_label(columns["additionalannotations"], "apl".__eq__)]] = ROLES.index("APL")
            self._stand_in[places] = each_label(columns["celltype"], lambda name: LARVAL_STAND_IN.get(name, 1), float)

    def signs(self, by_edges: Array | None) -> tuple[Array, str]:
        """With the words for where they come from."""
        sources = {f"the neurons' {name}": self._signs[name] for name in TRANSMITTERS if name in self._signs}
        sources |= {} if by_edges is None else {"the edges' transmitters": by_edges}
        for source, signs in sources.items():
            if (unknown := int(np.isnan(signs).sum())) < len(signs):
                return _filled(signs), f"from {source}" + f", with {unknown:,} unknown taken as +1" * bool(unknown)
        if not np.isnan(self._stand_in).all():
            return _filled(self._stand_in), "assumed: LN -1, MBIN 0, all others +1"
        return _filled(self._stand_in), "assumed: all +1"


def _filled(signs: Array) -> Array:
    return np.nan_to_num(signs, nan=1).astype(np.int8)
