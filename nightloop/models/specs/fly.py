"""The mechanisms that run on a connectome. The root says how large it is; the graph itself comes with the task."""

from collections.abc import Mapping
from typing import Any, ClassVar

from nightloop.models.fields import Choice, Condition, Fields, Flag, Integer, Number, SettingError, Values, at
from nightloop.models.specs.base import Lock, Mechanism, Shapes, Slot, inside, linear, matrix_flops, norm

PORTS = ("all", "real", "random")


def _cell_shapes(v: Values) -> Shapes:
    """Give the shapes of the cells, of which only spiking ones have a parameter."""
    if v["neuron"] == "rate":
        return {}
    return {"cells.raw_tau": ()}


def _penalty(doc: str, *domain: float) -> Number:
    return Number(f"the weight of the penalty on {doc}", default=0.0, low=0, high=1e6, domain=(0.0, *domain))


class Connectome(Mechanism):
    """The whole brain as a recurrence: each token drives it, and the head reads its state."""

    slot: ClassVar[Slot] = "operation"
    module = "brain.Brain"
    reads = ("d_model", "graph")
    wired = ("neurons", "edges", "port_cells")
    adds_to_stream = False
    fields: ClassVar[Fields] = {
        "rank": Integer("the width of the drive and of the read-out", default=64, domain=(16, 32, 64, 128, 256)),
        "neuron": Choice(
            "what a cell puts out; an integrating one spikes, and keeps its membrane from token to token",
            default="spiking",
            domain=("spiking", "rate", "integrating"),
        ),
        "view": Choice("what is read out", default="current", domain=("spike", "rate", "current")),
        "wiring": Choice("which edges", default="real", domain=("real", "shuffled", "none")),
        "sweeps": Integer(
            "the sweeps for each drive",
            default=1,
            high=64,
            domain=(1, 2, 3),
            only_if=Condition("there are edges", lambda v: v["wiring"] != "none"),
        ),
        "input_ports": Choice("the cells that are driven", default="all", domain=PORTS),
        "output_ports": Choice("the cells that are read", default="all", domain=PORTS),
        "normalise": Flag("a LayerNorm on the input, on the drive, and on the view `current`", default=True),
        "firing": _penalty("a mean activity other than 5%", 2.0),
        "orthogonality": _penalty("drive directions that overlap", 1.0),
        "participation": _penalty("a batch whose states are alike", 0.1),
    }
    locks: ClassVar[Mapping[str, Lock]] = {
        "penalties": Lock(members=("firing", "orthogonality", "participation"), weak=("wiring",))
    }

    def check(self, v: Values, path: str) -> None:
        for name, cells in zip(("input_ports", "output_ports"), v["port_cells"], strict=True):
            if v[name] != "all" and not 0 < cells < v["neurons"]:
                rule = f"the graph marks {cells} of its {v['neurons']} cells as such"
                raise SettingError(at(path, name), rule, "Leave it out, or build the graph with its neurons' classes.")

    def keywords(self, v: Values) -> dict[str, Any]:
        keywords = super().keywords(v)
        if v["normalise"]:
            del keywords["normalise"]
        return keywords

    def inner_norms(self, v: Values) -> list[str]:
        if not v["normalise"]:
            return []
        if v["view"] == "current":
            return ["input_norm", "drive_norm", "view_norm"]
        return ["input_norm", "drive_norm"]

    def width(self, v: Values) -> int:
        return v["rank"]

    def shapes(self, v: Values) -> Shapes:
        neurons = v["neurons"]
        rank = v["rank"]
        shapes = norm("norm", "layer_norm" if v["normalise"] else "none", v["d_model"])
        shapes |= linear("down", v["d_model"], rank)
        shapes |= linear("up", rank, neurons) | linear("read", neurons, rank) | {"raw_drive": (), "raw_step": ()}
        if v["wiring"] != "none":
            shapes["raw_gain"] = (neurons,)
        if v["wiring"] != "none" or self.slot == "attachment":
            shapes["raw_rest"] = (neurons,)
        if v["view"] != "spike":
            shapes["raw_analog"] = ()
        return shapes | _cell_shapes(v)

    def flops(self, v: Values, length: int) -> int:
        flops = matrix_flops(Connectome.shapes(self, v))
        if v["wiring"] != "none":
            flops += 2 * v["sweeps"] * v["edges"]
        return flops

    def activations(self, v: Values, length: int) -> int:
        return v["neurons"] * (6 + 4 * v["sweeps"])


class Brain(Connectome):
    """The whole brain beside a layer_loop: every sublayer sees what earlier chunks of tokens left in it."""

    slot = "attachment"
    module = "brain.Interleaved"
    fields: ClassVar[Fields] = {
        "chunk": Integer("the tokens for each drive", default=8, high=2**20, domain=(8, 16, 32, 64)),
        **Connectome.fields,
    }

    def shapes(self, v: Values) -> Shapes:
        return inside("brain", super().shapes(v)) | linear("back", v["rank"], v["d_model"])

    def flops(self, v: Values, length: int) -> int:
        for_each_chunk = super().flops(v, length) + 2 * v["rank"] * v["d_model"]
        return for_each_chunk // v["chunk"]

    def activations(self, v: Values, length: int) -> int:
        return super().activations(v, length) // v["chunk"] + 2 * v["d_model"]


class MushroomBody(Mechanism):
    """Projection neurons, a few winning Kenyon cells under APL's inhibition, and output neurons, on fixed wiring."""

    slot = "M"
    module = "mushroom.MushroomBody"
    reads = ("d_model", "graph")
    wired = ("mushroom_cells",)
    fields: ClassVar[Fields] = {
        "copies": Integer("how often the circuit is repeated side by side", default=1, high=256, domain=(1, 2, 4)),
        "wiring": Choice("which edges", default="real", domain=("real", "shuffled")),
        "sparsity": Number("the share of Kenyon cells that win", default=0.05, low=0, high=1, domain=(0.05, 0.1, 0.2)),
        "neuron": Choice("what a cell puts out", default="spiking", domain=("spiking", "rate")),
        "steps": Integer(
            "the membrane's steps for each token",
            default=1,
            high=64,
            domain=(1, 2, 4),
            only_if=Condition("neuron is spiking", lambda v: v["neuron"] == "spiking"),
        ),
    }

    def check(self, v: Values, path: str) -> None:
        if not all(v["mushroom_cells"]):
            rule = "the graph has no whole mushroom body: {} PN, {} KC and {} MBON".format(*v["mushroom_cells"])
            raise SettingError(path, rule, "Build it with its neurons' types: `nightloop connectome build --neurons`.")

    def shapes(self, v: Values) -> Shapes:
        pn, kc, mbon = (v["copies"] * cells for cells in v["mushroom_cells"])
        shapes = linear("up", v["d_model"], pn) | norm("norm", "rms_norm", kc) | linear("down", mbon, v["d_model"])
        return shapes | {"raw_apl": ()} | _cell_shapes(v)

    def flops(self, v: Values, length: int) -> int:
        pn, kc, mbon = v["mushroom_cells"]
        return super().flops(v, length) + 2 * v["copies"] * kc * (pn + mbon)

    def activations(self, v: Values, length: int) -> int:
        pn, kc, mbon = v["mushroom_cells"]
        return v["copies"] * (pn + kc * (5 + 4 * v["steps"]) + mbon)
