from torch import nn


def rms_norm(width: int) -> nn.Module:
    return nn.RMSNorm(width, eps=1e-5)


def layer_norm(width: int) -> nn.Module:
    return nn.LayerNorm(width, eps=1e-5)
