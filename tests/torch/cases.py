"""PyTorch's own operator and module cases, run through the table: values and gradients.

    python -m tests.torch.cases [--device cpu] [--most 5] [--dtype int64] [PATTERN]

The cases come from the installed wheel. It prints each operator that is wrong or refused, and the counts.
"""

import argparse
import collections
import random
import re
import warnings
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch import fx
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree

from veles_lite import jit, ops
from veles_lite.ops import random as random_ops
from veles_lite.ops.differentiation import pulled_back
from veles_lite.torch.compiling.recording import recorded
from veles_lite.torch.graphs import NUMPY_TYPES
from veles_lite.torch.replay import replay


class Refused(Exception):
    pass


@dataclass
class Case:
    function: object
    """It takes the tensors, and gives any tree."""
    tensors: list
    is_arbitrary: bool = False
    """Whether its values are whatever lay in memory."""

    def results(self, *tensors):
        """Copies, so that a view of an input is computed too."""
        leaves = pytree.tree_leaves(self.function(*tensors))
        return tuple(y.clone() for y in leaves if isinstance(y, torch.Tensor))


def case_of(function, *args, is_arbitrary=False, **kwargs):
    leaves, structure = pytree.tree_flatten((args, kwargs), lambda item: isinstance(item, torch.Size))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = pytree.tree_unflatten([given.get(*pair) for pair in enumerate(leaves)], structure)
        return function(*args, **kwargs)

    return Case(call, [leaves[place] for place in places], is_arbitrary)


def module_case(module, *args, **kwargs):
    """Its weights are inputs, and its buffers after the call are results."""

    def call(parameters, buffers, args, kwargs):
        return torch.func.functional_call(module, (parameters, buffers), args, kwargs), buffers

    return case_of(call, dict(module.named_parameters()), dict(module.named_buffers()), args, kwargs)


def graph_of(case, count=None):
    """As `torch.compile` records it, with the places of what it takes and gives. An empty result has none."""
    if any(x.layout != torch.strided for x in case.tensors):
        raise Refused("a sparse tensor")  # which Dynamo leaves to PyTorch
    graph = fx.Graph()
    inputs = [graph.placeholder(f"x{place}") for place in range(len(case.tensors))]
    call = graph.call_function(lambda *tensors: case.results(*tensors), tuple(inputs))
    count = len(case.results(*_copies(case.tensors))) if count is None else count
    graph.output([fx.Proxy(call)[place].node for place in range(count)])
    recording = recorded(module := fx.GraphModule(torch.nn.Module(), graph), case.tensors)
    if "an empty tensor with a gradient" in recording.refusals.values():  # which the table takes, unlike that backend
        recording = recorded(module, [x.detach() for x in case.tensors])
    if recording.refusals:
        raise Refused(next(iter(recording.refusals.values())))
    places = [recording.results.index(y) if y.example.numel() else y.example for y in recording.outputs]
    return recording.graph, recording.used, places


def _copies(tensors):
    return [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]


def in_pytorch(case, dys=None):
    """The results, a random gradient for each that has one, and the gradients of the inputs."""
    tensors, generator = _copies(case.tensors), torch.Generator().manual_seed(0)
    ys = case.results(*tensors)
    dys = dys or [torch.randn(y.shape, dtype=y.dtype, generator=generator) if y.requires_grad else None for y in ys]
    pairs = [(y, dy) for y, dy in zip(ys, dys, strict=True) if dy is not None]
    wanted = [x for x in tensors if x.requires_grad]
    if pairs and wanted:
        torch.autograd.backward(*zip(*pairs, strict=True), inputs=wanted)
    return ys, dys, [torch.zeros_like(x) if x.grad is None else x.grad for x in wanted]


def traced(case, dys):
    """A function of `ops` that gives the results and then the gradients, and its arguments."""
    graph, used, places = graph_of(case, len(dys))
    given = [None if x is None else x.numpy(force=True) for x in (*case.tensors, *dys)]

    def function(arrays):
        values = [x if x is None or x.size else ops.zeros(x.shape, x.dtype) for x in given]
        values = [arrays.get(*pair) for pair in enumerate(values)]
        inputs, ys = values[: len(case.tensors)], []

        def forward(*inputs):
            outputs = replay(graph, [inputs[place] for place in used])
            ys.extend(outputs[y] if isinstance(y, int) else ops.zeros(y.shape, NUMPY_TYPES[y.dtype]) for y in places)
            return ys

        dxs = pulled_back(forward, inputs, values[len(inputs) :])
        triples = zip(case.tensors, inputs, dxs, strict=True)
        return ys + [ops.zeros_like(x) if dx is None else dx for tensor, x, dx in triples if tensor.requires_grad]

    return function, {place: x for place, x in enumerate(given) if x is not None and x.size}


def check(case, device="numpy", expected=None, has_poles=False):
    """Raises `Refused`, or an `AssertionError` if the table is wrong. At a pole, any gradient will do."""
    ys, dys, dxs = expected or in_pytorch(case)
    (function, arrays), empties = traced(case, dys), {}

    def without_empties(arrays):
        results = function(arrays)
        empties.update({place: np.zeros(y.shape, y.dtype) for place, y in enumerate(results) if not y.size})
        return {place: y for place, y in enumerate(results) if y.size}, ops.zeros(())

    with mock.patch.object(random_ops, "mix_bits", wraps=random_ops.mix_bits) as draws:
        results = jit(without_empties, device=device)(arrays)[0] | empties
    for place, tensor in enumerate([*ys, *dxs]):
        ours, theirs = np.asarray(results[place]), tensor.numpy(force=True)
        name = f"result {place}" if place < len(ys) else f"gradient {place - len(ys)}"
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{name} is {ours.shape}, not {theirs.shape}"
        if draws.called or case.is_arbitrary:
            continue
        if has_poles and place >= len(ys):
            ours, theirs = ours[abs(theirs) < 1e12], theirs[abs(theirs) < 1e12]
        try:
            _assert_close(ours, theirs, name)
        except AssertionError:
            if theirs.dtype != np.float32 or not _is_as_near_the_truth(ours, theirs, case, dys, place):
                raise


def _is_as_near_the_truth(ours, theirs, case, dys, place):
    """Where a case magnifies rounding, float64 decides: we may be at most four times as far from it as PyTorch is."""
    widened = [
        [x.double() if x is not None and x.dtype == torch.float32 else x for x in own] for own in (case.tensors, dys)
    ]
    ys, _, dxs = in_pytorch(Case(case.function, widened[0]), widened[1])
    truth = [*ys, *dxs][place].numpy(force=True)
    return (
        np.isfinite(truth).all()
        and ours.shape == truth.shape
        and abs(ours - truth).max() <= 4 * abs(theirs - truth).max()
    )


def _assert_close(ours, theirs, name):
    if theirs.dtype.kind in "biu":
        np.testing.assert_array_equal(ours, theirs, name)
        return
    tolerance = 1e-9 if np.finfo(theirs.dtype).bits == 64 else 1e-4
    sizes = abs(theirs[np.isfinite(theirs)])
    scale = max(np.median(sizes), 1) if sizes.size else 1
    np.testing.assert_allclose(ours, theirs, tolerance, tolerance * scale, err_msg=name)


def has_static_shapes(case):
    """Whether PyTorch itself can run it without its values."""
    try:
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            results = case.function(*map(mode.from_tensor, case.tensors))
    except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
        return False
    except Exception:
        return True
    return results is not NotImplemented


def operator_cases(info, dtype):
    differentiates = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    # Integers tie, and PyTorch doesn't promise which of equal values these name.
    names_any = info.name in ("topk", "kthvalue", "median", "nanmedian") and not dtype.is_floating_point
    function = (lambda *args, **kwargs: pytree.tree_leaves(info.op(*args, **kwargs))[0]) if names_any else info.op
    for sample in info.sample_inputs("cpu", dtype, requires_grad=differentiates and dtype.is_floating_point):
        is_arbitrary = info.has_nondeterministic_output or "empty" in info.name
        yield partial(case_of, function, sample.input, *sample.args, is_arbitrary=is_arbitrary, **sample.kwargs)


def module_cases(info, dtype):
    def case(sample, training):
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
        if info.is_lazy:
            module(*given.args, **given.kwargs)
        return module_case(module, *given.args, **given.kwargs)

    for training in (True, False) if info.train_and_eval_differ else (True,):
        for sample in info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=training):
            if sample.forward_input is not None:
                yield partial(case, sample, training)


def families(dtype=torch.float32):
    """For each operator and module by name, a function that gives the makers of its cases."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    found = {
        info.full_name: partial(operator_cases, info, dtype) for info in op_db if info.supports_dtype(dtype, "cpu")
    }
    return found | {
        f"module {info.name}": partial(module_cases, info, dtype) for info in module_db if dtype in info.dtypes
    }


def outcomes(family, device="numpy", most=None, seed=0):
    """For each case: "right", "refused", "dynamic" or "wrong", and why. Those that PyTorch fails on are left out."""
    torch.manual_seed(seed)
    makers = [*enumerate(family())]
    for number, make in sorted(random.Random(seed).sample(makers, min(most or len(makers), len(makers)))):
        try:
            expected = in_pytorch(case := make())
        except (RuntimeError, TypeError, ValueError, AssertionError):
            continue
        try:
            check(case, device, expected=expected)
            yield "right", ""
        except Refused as error:
            yield "refused" if has_static_shapes(case) else "dynamic", f"case {number}: {error}"
        except Exception as error:
            yield "wrong", f"case {number}: {type(error).__name__} {' '.join(str(error).split())[:400]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names")
    parser.add_argument("--device", default="numpy")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--most", type=int, help="cases for each name")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts = collections.defaultdict(collections.Counter)
    for name, family in families(getattr(torch, options.dtype)).items():
        if re.search(options.pattern, name):
            found = [*outcomes(family, options.device, options.most, options.seed)]
            verdicts = [verdict for verdict, _ in found]
            worst = next((own for own in ("wrong", "refused", "dynamic", "right") if own in verdicts), None)
            kind = "module" if name.startswith("module") else "operator"
            counts[f"{kind} cases"].update(verdicts)
            counts[f"{kind}s"].update([worst] if worst else [])
            if worst in ("wrong", "refused"):
                why = found[verdicts.index(worst)][1]
                print(f"{worst} {name} ({verdicts.count(worst)} of {len(found)}), {why}", flush=True)
    for kind, own in counts.items():
        print(f"{kind}: {dict(own)}, {own['right'] / max(own.total() - own['dynamic'], 1):.1%} of the static ones")
    return any(own["wrong"] for own in counts.values())


if __name__ == "__main__":
    raise SystemExit(main())
