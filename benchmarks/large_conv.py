"""One large 3×3 convolution with both its gradients: the workload that is bound by arithmetic alone."""

import numpy as np

from veles_lite import Workflow
from veles_lite.units import Backward, Conv, Tensor

SHAPE = (128, 32, 32, 128)


def large_conv(shape: tuple[int, int, int, int] = SHAPE) -> Workflow:
    flow, conv = Workflow(), Conv(shape[3], 3, padding=1, bias=False, name="conv")
    rng = np.random.default_rng(0)
    conv.input = Tensor(rng.standard_normal(shape, np.float32))
    conv.input.gradient.allocate(shape)
    conv.output.keep().gradient.write(rng.standard_normal(shape, np.float32))
    flow.end_point.link_from(Backward(conv, name="conv_backward").link_from(conv.link_from(flow.start_point)))
    return flow
