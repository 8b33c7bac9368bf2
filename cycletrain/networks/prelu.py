"""PReLU with a quicker backward pass on a CPU, where PyTorch's own goes element by element."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PReLU(nn.PReLU):
    """For N x C x H x W features, with one slope per channel."""

    def forward(self, input: Tensor) -> Tensor:
        if input.device.type != "cpu" or not torch.is_grad_enabled():
            return super().forward(input)
        return _Rectify.apply(input, self.weight.to(input.dtype))


class _Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(features, slopes)
        return F.prelu(features, slopes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        features, slopes = ctx.saved_tensors
        # ReLU's backward, which is vectorised where a comparison and `where` are not.
        passed = torch.ops.aten.threshold_backward(grad, features, 0)
        blocked = grad - passed
        return passed.addcmul(blocked, slopes[:, None, None]), (blocked * features).sum((0, 2, 3))
