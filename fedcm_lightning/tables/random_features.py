"""The built-in encoder of pictures: coarse pixels, and pooled responses to fixed random filters.

Such features need no training and no download, and do about as well as a small trained network (Saxe et al., 2011).
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, conv2d

SIDE, FILTERS, PATCH = 32, 32, 5


def encode(pixels: Tensor) -> Tensor:
    """`(n, 3, SIDE, SIDE)` to `(n, features)`. The filters look at two scales."""
    random = np.random.RandomState(0)  # its stream never changes
    found = [avg_pool2d(pixels.mean(1, keepdim=True), 2), adaptive_avg_pool2d(pixels, 2)]
    for scaled in (pixels, avg_pool2d(pixels, 2)):
        filters = torch.from_numpy(random.standard_normal((FILTERS, 3, PATCH, PATCH)).astype(np.float32))
        filters = avg_pool2d(filters, 3, 1, 1)  # smooth ones answer to shapes, and less to grain
        responses = conv2d(scaled, filters - filters.mean((1, 2, 3), keepdim=True))
        responses = torch.cat([responses, -responses], 1).relu()
        found += [adaptive_avg_pool2d(responses, 2), responses.amax((2, 3))]
    return torch.cat([each.flatten(1) for each in found], 1)
