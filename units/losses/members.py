"""The loss of an ensemble whose members learn side by side, each fold from rows of its own."""

import numpy as np

from veles_lite import ops
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops import Value
from veles_lite.units.batches.tensor import array_text
from veles_lite.units.losses.loss import Loss


class MemberLoss(Loss):
    """The input is (batch, folds, kinds, outputs), and the target (batch, folds, 2): each row's label and its weight.

    One output is a number, and has the squared error. Several are the scores of classes, and have the cross-entropy.
    """

    MAPPING = ("member_loss",)

    def check_target(self) -> None:
        if len(self.input.shape) != 4 or self.target.shape[1:] != (self.input.shape[1], 2):
            raise BadFormatError(f"{shape_text(self.target.shape)} targets don't fit its {array_text(self.input)}.")

    def forward(self, output: Value, target: Value) -> Value:
        labels, weights = target[:, :, :1], target[:, :, 1:]
        if output.shape[-1] == 1:
            return weights * (output[..., 0] - labels) ** 2
        is_true = labels[..., None] == np.arange(output.shape[-1], dtype=np.float32)
        return weights * (ops.logsumexp(output, -1) - ops.sum(ops.where(is_true, output, 0), axis=-1))
