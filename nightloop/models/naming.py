"""What a setting may be called. One that has lost its connectome does not keep a fly's name, or its wiring's label."""

from nightloop.models.anchors import ANCHORS
from nightloop.models.setting import Setting

EDGELESS = "edgeless"
"""What a connectome's cells are called without their edges."""
_MOST_PARTS = 3


def wiring_label(setting: Setting, graph_label: str) -> str | None:
    """Say which wiring a setting runs on, in a task with this graph. None if it uses none of the graph's edges."""
    wirings = _wirings(setting)
    if not wirings:
        return None
    if wirings == {"real"}:
        return graph_label
    if wirings == {"shuffled"}:
        return f"{graph_label} (shuffled)"
    return f"{graph_label} (partly shuffled)"


def inherited_name(name: str, parent: Setting, child: Setting) -> str:
    """Name an edit of `parent`, whose name is given without its number. It keeps that name while it is true."""
    was_wired = bool(_wirings(parent)) or _is_a_flys(name)
    lost_its_edges = was_wired and not _wirings(child)
    regained_them = EDGELESS in name.split("-") and bool(_wirings(child))
    if lost_its_edges or regained_them:
        return _name_from_mechanisms(child)
    return name


def _wirings(setting: Setting) -> set[str]:
    """Find which edges its mechanisms use: the real ones, shuffled ones, or both."""
    return {item.values["wiring"] for item in setting.items if item.spec.wired} - {"none"}


def _is_a_flys(name: str) -> bool:
    return name in ANCHORS and ANCHORS[name].group == "fly"


def _name_from_mechanisms(setting: Setting) -> str:
    """Name a setting after its first few mechanisms, as in `attention-mlp`."""
    parts = [EDGELESS if item.values.get("wiring") == "none" else item.type for item in setting.items]
    distinct = list(dict.fromkeys(parts))
    return "-".join(distinct[:_MOST_PARTS]) or "embedding"
