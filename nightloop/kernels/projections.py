"""The narrow linear maps of recall and of mHC, from projections.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import NORM_EPS, WIDEST_VECTOR, dense, run

WIDEST_NARROW = 128
"""A block's products are kept on the stack."""


class AddProjected(torch.autograd.Function):
    """x plus a linear map of features that have no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, features: Tensor, weight: Tensor) -> Tensor:
        y = torch.empty_like(x)
        ctx.sizes = (x.numel() // len(weight), *weight.shape)
        run("add_projected_forward", y, x, features, weight, *ctx.sizes)
        ctx.save_for_backward(features)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        [features] = ctx.saved_tensors
        d_weight = features.new_empty(ctx.sizes[1:])
        run("add_projected_backward", d_weight, dense(d_y), features, *ctx.sizes)
        return d_y, None, d_weight


def add_projected(x: Tensor, features: Tensor, weight: Tensor) -> Tensor:
    width, narrow = x.shape[-1], features.shape[-1]
    if width % WIDEST_VECTOR or features.requires_grad or features.shape[:-1] != x.shape[:-1]:
        return NotImplemented
    return AddProjected.apply(dense(x), dense(features), dense(weight, width, narrow))


class ProjectNormed(torch.autograd.Function):
    """A linear map of x over its root mean square. It keeps the inverse of that, and never writes the normed x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        narrow, width = weight.shape
        rows = x.numel() // width
        y = x.new_empty(*x.shape[:-1], narrow)
        inverses = x.new_empty(rows)
        run("project_normed_forward", y, inverses, x, weight, bias, eps, rows, width, narrow)
        ctx.save_for_backward(x, weight, inverses)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, weight, inverses = ctx.saved_tensors
        narrow, width = weight.shape
        gradients = (torch.empty_like(x), torch.empty_like(weight), weight.new_empty(narrow))
        run("project_normed_backward", *gradients, dense(d_y), x, weight, inverses, len(inverses), width, narrow)
        return *gradients, None


def project_normed(x: Tensor, weight: Tensor, bias: Tensor, eps: float = NORM_EPS) -> Tensor:
    narrow, width = len(weight), x.shape[-1]
    if width % WIDEST_VECTOR or narrow > WIDEST_NARROW:
        return NotImplemented
    return ProjectNormed.apply(dense(x), dense(weight, narrow, width), dense(bias, narrow), float(eps))


def normed_linear(x: Tensor, weight: Tensor) -> Tensor:
    return project_normed(x, weight, bias=weight.new_zeros(len(weight)))
