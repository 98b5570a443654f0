"""What MT-LNN's own parameters have become."""

import torch
from torch import Tensor

from nightloop.models.modules.coherence import Coherence
from nightloop.models.modules.liquid import Liquid
from nightloop.models.modules.microtubule import MicrotubuleAttention
from nightloop.models.modules.model import LanguageModel
from nightloop.models.modules.workspace import Workspace


def parts(model: LanguageModel, windows: Tensor) -> dict[str, float]:
    """Over all layers."""
    modules, figures = list(model.modules()), dict[str, Tensor]()
    if liquids := [module for module in modules if isinstance(module, Liquid)]:
        taus, couplings = (
            torch.cat([own.taus().flatten() for own in liquids]),
            [own.lateral.coupling for own in liquids],
        )
        figures |= {f"liquid.tau_{name}": getattr(taus, name)() for name in ("mean", "std", "min", "max")}
        figures["liquid.gamma"] = _mean([own.gtp_gamma.clamp(min=1e-4) for own in liquids])
        figures["liquid.lateral_off_diagonal"] = _mean([(own - own.diag().diag()).norm() for own in couplings])
        figures["liquid.rmc_gate"] = _mean([own.lateral.rmc_gate.sigmoid() for own in liquids])
    if attentions := [module for module in modules if isinstance(module, MicrotubuleAttention)]:
        figures["attention.polarity_std"] = torch.cat([own.polarity_direction for own in attentions]).std(correction=0)
    if workspaces := [module for module in modules if isinstance(module, Workspace)]:
        figures["workspace.broadcast_gate"] = _mean([own.gate for own in workspaces])
    for own in [module for module in modules if isinstance(module, Coherence)][-1:]:
        figures |= {"coherence.scale": own.scale, "coherence.collapse_threshold": own.threshold}
        gates: list[Tensor] = []
        with own.collapse.register_forward_hook(lambda module, inputs, gate, gates=gates: gates.append(gate)):
            model(windows[:2, :-1], last=1)
        figures["coherence.collapse_gate_last"] = gates[-1][:, -1].mean()
    return {name: value.item() for name, value in figures.items()}


def _mean(scalars: list[Tensor]) -> Tensor:
    return torch.stack(scalars).mean()
