"""`from_torch` gives an ordinary layer that computes what its module does."""

import copy
import itertools
import json
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from tests.backends import EVERY_BACKEND, open_backend
from tests.torch.modules.comparing import Module, assert_learns_alike, assert_same_state
from veles_lite import BadFormatError, Pipeline, Sink, Source, grad, jit, vmap
from veles_lite import units as u
from veles_lite.testing import assert_close
from veles_lite.units import from_torch


def small_cnn(*more):
    convolution = nn.Conv2d(1, 4, 3, padding=1, bias=False)
    return nn.Sequential(
        convolution, nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), *more, nn.Linear(64, 10)
    )


def digits(count):
    x, y = u.load_dataset("digits").train.take(np.arange(count))
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2)), y


@pytest.mark.parametrize("label", EVERY_BACKEND)
def test_training_takes_the_steps_of_pytorch(label):
    module, (x, y) = small_cnn(), digits(17)  # the last batch has one sample
    layer = from_torch(module, torch.zeros(1, 1, 8, 8))
    training = u.Training(
        u.Dataset((x, y), (x, y)),
        layer,
        u.SoftmaxCrossEntropy(),
        u.SGD(0.05, 0.9),
        epochs=2,
        batch_size=8,
        shuffle=False,
    )
    training.fit(open_backend(label))

    optimizer = torch.optim.SGD(module.parameters(), 0.05, 0.9)
    for batch, labels in 2 * [*zip(torch.tensor(x).split(8), torch.tensor(y).long().split(8), strict=True)]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(batch), labels).backward()
        optimizer.step()
    assert_same_state(layer, module)
    assert_close(training.predict(x), module.eval()(torch.tensor(x)).softmax(1).detach().numpy())


def test_the_module_is_left_as_it_was():
    module = small_cnn(nn.Dropout(0.5)).eval()
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    layer = from_torch(module, torch.ones(2, 1, 8, 8))
    layer(digits(4)[0], "numpy")
    assert not any(part.training for part in module.modules())
    assert all(torch.equal(tensor, before[key]) for key, tensor in module.state_dict().items())
    assert torch.equal(generator, torch.get_rng_state())
    assert layer.state_dict()["1.num_batches_tracked"] == 1


def test_dropout_and_batch_norm_follow_the_mode():
    module, x = nn.Sequential(nn.BatchNorm1d(50), nn.Dropout(0.25)).eval(), torch.randn(40, 50)
    layer, expected = from_torch(module, x), module(x).detach().numpy()
    assert_close(layer(x.numpy(), "numpy", training=False), expected)
    first, second = (layer(x.numpy(), training=True) for _ in range(2))
    assert abs(np.mean(first == 0) - 0.25) < 0.04
    assert not np.array_equal(first == 0, second == 0)
    state = layer.state_dict()
    layer.freeze()(x.numpy(), training=True)
    assert torch.equal(layer.state_dict()["0.running_mean"], state["0.running_mean"])


def test_a_part_in_evaluation_stays_so():
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4, 0.1, 0.3))
    module[1].eval()
    module[2].bias.requires_grad_(False)
    assert_learns_alike(module, torch.randn(5, 3))


def test_tied_weights_stay_tied():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    assert_learns_alike(nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), first), torch.randn(5, 3))


def _with_a_teacher(self, x):
    y = self.student(x)
    with torch.no_grad():
        self.teacher.weight.mul_(0.9).add_(0.1 * self.student.weight)
        target = self.teacher(x) + self.student(x)
    self.centre.data = 0.5 * self.centre + y.data.mean(0)
    return y - target - self.centre + y.detach() * torch.tensor([1.0, 2, 3]) + self.plain


def test_no_gradient_passes_no_grad_or_data():
    teacher = nn.Linear(3, 3).requires_grad_(False)
    attributes = {"student": nn.Linear(3, 3), "centre": nn.Buffer(torch.zeros(3)), "plain": torch.ones(3)}
    assert_learns_alike(Module(_with_a_teacher, teacher=teacher, **attributes), torch.randn(5, 3))


def _assigning(self, x):
    y = self.dense(x)
    self.older, self.old = self.old, 0.5 * self.old + y.detach().mean(0)
    self.codes.data.mul_(0.5).add_(y.detach().mean(0))
    self.seen, last = y, self.last.data
    self.last.data = y.detach().amax(0)
    y = y + last - 0.5 * self.last + self.level
    self.level.copy_(self.seen.detach().mean())
    if self.cache is None:
        self.cache = torch.arange(3.0)
    return y * self.codes + self.old - 2 * self.older + self.cache


def test_state_follows_assignments_and_starts_as_the_modules():
    state = {"old": nn.Buffer(torch.ones(3)), "older": nn.Buffer(torch.zeros(3), persistent=False)}
    state |= {"last": nn.Buffer(torch.ones(3)), "level": nn.Buffer(torch.ones(3))}
    state["codes"] = nn.Parameter(torch.ones(3), requires_grad=False)
    module = Module(_assigning, dense=nn.Linear(3, 3), cache=None, **state)
    assert_learns_alike(nn.Sequential(module), torch.randn(5, 3), fresh=copy.deepcopy(nn.Sequential(module)))


def _changing_in_place(self, x):
    y, total = self.dense(x), torch.zeros(len(x), 3)
    self.mean.data.mul_(0.5).add_(y.mean(0)).div_(2)
    total[:, 1:] += y[:, :2] - self.listed[0][1:]
    alias = torch.zeros_like(y).detach()
    alias += y
    y.unsqueeze_(1).transpose_(1, 2)
    return total * self.mean + y[..., 0] * self.dense(x).detach_() + alias.flatten().view_as(x).mul_(2) + alias


def test_writes_reach_what_shares_their_memory():
    module = Module(_changing_in_place, dense=nn.Linear(3, 3), mean=nn.Buffer(torch.ones(3)))
    module.listed = [module.dense.bias]
    assert_learns_alike(module, torch.randn(5, 3))


def test_a_batch_norm_without_momentum_averages_all_batches():
    assert_learns_alike(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, momentum=None)), torch.randn(5, 3))


def _asking(self, x):
    y = torch.vmap(torch.outer)(self.dense(x), x).sum(1) * torch.tensor(4.0).sqrt().item()
    answers = y.grad_fn is None, y.is_leaf, y.detach().requires_grad, not self.dense.bias.is_leaf
    return torch.distributions.Normal(y, 1.0).log_prob(x).reshape(x.shape) * (0 if any(answers) else 0.1)


def test_python_gets_pytorchs_answers():
    assert_learns_alike(Module(_asking, dense=nn.Linear(3, 3)), torch.randn(5, 3), example=torch.ones(2, 3))


def test_a_weight_without_a_gradient_does_not_decay():
    parts = {name: nn.Linear(3, 3) for name in ("student", "teacher", "unused")}
    module, x = Module(lambda self, x: self.student(x) * self.teacher(x).detach(), **parts), np.ones((4, 3), np.float32)
    layer = from_torch(module, x)
    u.Training(u.Dataset((x, x), (x, x)), layer, u.MeanSquaredError(), u.AdamW(0.1), epochs=1).fit("numpy")
    changed = {key for key, tensor in layer.state_dict().items() if not torch.equal(tensor, module.state_dict()[key])}
    assert changed == {"student.weight", "student.bias"}


def test_a_model_refuses_a_size_of_batch_that_takes_another_path():
    module = Module(lambda self, x: self.dense(x) * (1 if len(x) != 4 else 2), dense=nn.Linear(3, 3))
    x = torch.ones(9, 3)
    training = u.Training(u.Dataset(*[(x.numpy(), x.numpy())] * 2), from_torch(module, x), u.MeanSquaredError())
    training.initialize(open_backend("cpu"))
    model = training.as_model()
    assert_close(model.predict(x[:5].numpy()), module(x[:5]).detach().numpy())
    with pytest.raises(BadFormatError, match=r"captured for x.shape\[0\] != 4"):
        model.predict(x[:4].numpy())


def test_weights_may_have_the_names_of_a_layers_attributes():
    names = "input", "name", "graph", "state", "draws"
    weights = {name: nn.Parameter(torch.randn(3)) for name in names}
    assert_learns_alike(
        Module(lambda self, x: x.relu_() * sum(map(self.get_parameter, names)), **weights), torch.randn(5, 3)
    )


def test_weights_go_both_ways():
    layer, other, x = from_torch(small_cnn(), torch.zeros(2, 1, 8, 8)), small_cnn().eval(), digits(3)[0]
    before = layer(x, "numpy", training=False)
    with pytest.raises(BadFormatError, match=r"its 5\.bias is 10, not 3"):
        layer.load_state_dict(other.state_dict() | {"5.bias": torch.zeros(3)})
    with pytest.raises(BadFormatError, match="it has no head"):
        layer.load_state_dict(other.state_dict() | {"head": torch.zeros(3)})
    assert np.array_equal(layer(x, training=False), before)
    layer.load_state_dict(other.state_dict())
    assert_close(layer(x, training=False), other(torch.tensor(x)).detach().numpy())
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert np.array_equal(twin(x, "numpy", training=False), layer(x, training=False))


def test_other_sizes_are_right_or_refused():
    def forward(self, x):
        y = self.conv(x) / x.shape[-1] ** 0.5
        y = y * 2 if len(x) == 1 else y
        return y if x.shape[2] < 20 else -y

    module = Module(forward, conv=nn.Conv2d(2, 3, 3))
    layer = from_torch(module, torch.zeros(1, 2, 8, 8))
    for shape in (1, 2, 8, 8), (4, 2, 9, 30), (1, 2, 19, 5):
        x = torch.randn(shape)
        assert_close(layer(x.numpy(), "numpy"), module(x).detach().numpy())
    with pytest.raises(BadFormatError, match=r"captured for x.shape\[2\] <=? (19|20).*x of 4×2×20×8"):
        layer(np.zeros((4, 2, 20, 8), np.float32))
    with pytest.raises(BadFormatError, match=r"put Transpose\(\(2, 0, 1\)\) before it"):
        layer(np.zeros((4, 8, 8, 2), np.float32))
    with pytest.raises(BadFormatError, match="x is 4×8, but the example's is 1×2×8×8"):
        layer(np.zeros((4, 8), np.float32))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_modules_take_any_length(kind):
    module = Module(lambda self, x: self.cell(x)[0][:, -1], cell=kind(3, 4, batch_first=True, bidirectional=True))
    layer, x = from_torch(module, torch.zeros(2, 5, 3)), torch.randn(3, 9, 3)
    assert_close(layer(x.numpy(), "numpy"), module(x).detach().numpy())
    lengths = [9, 2, 4]
    alone = torch.cat([module(x[row, None, :length]) for row, length in enumerate(lengths)])
    assert_close(layer(u.Sequences(x.numpy(), lengths)), alone.detach().numpy())


def test_a_sequence_may_have_one_step():
    block = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True).eval()
    module = Module(lambda self, x: self.block(x) * (2 if x.shape[1] > 1 else 3), block=block)
    layer, plain = from_torch(module, torch.zeros(2, 5, 4)), from_torch(block, torch.zeros(2, 5, 4))
    for shape in (3, 1, 4), (1, 1, 4), (1, 2, 4):
        x = torch.randn(shape)
        assert_close(layer(x.numpy(), "numpy", training=False), module(x).detach().numpy())
    assert len(plain._capture.evaluation) == 1


def test_a_tuple_of_results_is_a_dict_among_units(tmp_path):
    module = Module(lambda self, x: (self.dense(x), (None, x.exp() * self.dense.bias)), dense=nn.Linear(2, 2))
    layer, x = from_torch(module, torch.zeros(1, 2)), np.float32([[1, 2], [0, -1], [3, 1]])
    _, (nothing, second) = layer(x, "numpy")
    assert nothing is None
    assert_close(second, module(torch.tensor(x))[1][1].detach().numpy())

    targets = {"output1": x, "output2_2": -x}
    losses = {name: u.MeanSquaredError() for name in targets}
    training = u.Training(u.Dataset((x, targets), (x, targets)), layer, losses, epochs=2)
    training.fit("numpy")
    training.save(tmp_path / "model.safetensors")
    module.load_state_dict(layer.state_dict())
    predicted = u.load_model(tmp_path / "model.safetensors", "numpy").predict(x)
    assert predicted.keys() == targets.keys()
    assert_close(predicted["output2_2"], module(torch.tensor(x))[1][1].detach().numpy())


def test_inputs_and_results_go_by_name():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 3)

        def forward(self, tokens, scale=1, gains=None):
            y = self.table(tokens) * gains[..., None] * scale
            return {"each": y, "both": (y.sum(1), None), "cache": object()}

    module, tokens, gains = Pair(), torch.tensor([[1, 4], [0, 2]]), torch.rand(2, 2)
    layer, expected = from_torch(module, tokens, 3, gains=gains.numpy()), module(tokens, 3, gains)
    y = jit(lambda: layer({"gains": gains.numpy(), "tokens": tokens.int().numpy()}), device="numpy")()
    assert y.keys() == {"each", "both"}
    assert_close(y["both"][0].read(), expected["both"][0].detach().numpy())
    with pytest.raises(BadFormatError, match=r"tensors of its example \(tokens, gains\), not 1 by position"):
        layer(tokens.numpy(), "numpy")
    with pytest.raises(BadFormatError, match="its input holds fractions"):
        from_torch(module.table, tokens)(np.float32([[1.5, 2]]), "numpy")


def test_it_nests_in_transforms():
    module, x = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).double(), torch.randn(5, 2).double()
    layer = from_torch(module, x)
    slope = grad(lambda x: layer(x[None]).sum())
    curvature = jit(vmap(grad(lambda x: slope(x)[0])), device="numpy")(x.numpy()).read()
    expected = torch.func.vmap(torch.func.hessian(lambda x: module(x).sum()))(x)[:, 0]
    assert_close(curvature, expected.detach().numpy(), tolerance=1e-12)


def _counting(self, x):
    self.calls += 1
    return x * self.calls


def _binarized(self, x):
    y = self.dense(x)
    y.data = y.data.sign()
    return y


def _clipped(self, x):
    self.dense.weight.data.clamp_(-0.1, 0.1)
    return self.dense(x)


def _carrying(self, x):
    self.mean = 0.5 * self.mean + x.detach().mean(0)
    return x - self.mean


def _remembering(self, x):
    if not self.training:
        self.memory.append(x)
    return sum(self.memory, x)


def _counting_in_a_dict(self, x):
    self.counts["calls"] += 1
    return x


def _starting_from_data(self, x):
    if not self.calls:
        self.calls = 1
        self.centre.copy_(x.detach().mean(0))
    return x - self.centre


def _growing(self, x):
    self.centre = torch.cat([self.centre, x.detach()[0]])
    return x


def _rectified(self, x):
    y = self.dense(x)
    with torch.no_grad():
        nn.functional.relu(y, inplace=True)
    return y


def _hooked(self, x):
    (y := self.dense(x)).register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (_counting, "changes calls at each call"),
        (lambda self, x: x * random.random(), "random numbers only once"),
        (_carrying, "changes mean at each call.*register_buffer"),
        (_remembering, "changes memory at each call"),
        (_counting_in_a_dict, "changes counts at each call"),
        (_starting_from_data, "first call sets calls"),
        (_growing, "gives centre another shape"),
        (_hooked, "hook on a gradient"),
        (_binarized, "through .data"),
        (_rectified, "under no_grad"),
        (lambda self, x: torch.sign(x.data, out=x.data) * x, "through .data"),
        (lambda self, x: x @ self.turned, "reaches dense.weight through a view"),
        (lambda self, x: x * next(self.counter), "change from call to call"),
        (lambda self, x: self.dense.requires_grad_(False)(x), "sets a parameter's requires_grad"),
        (lambda self, x: torch.autograd.grad(x.sin().sum(), x)[0], "takes a gradient"),
        (lambda self, x: setattr(self.centre, "data", x.detach()) or x, "another shape"),
        (lambda self, x: torch.func.jvp(torch.sin, (x,), (x,))[1], "takes a gradient"),
        (lambda self, x: self.dense(x) * self.twin, "dense.bias and twin share memory"),
        (lambda self, x: x * self.dense.bias.tolist()[0], "tolist"),
        (lambda self, x: x * torch.tensor(4.0).add_(x.sum()).item(), "depends on values"),
        (_clipped, "through .data"),
        (lambda self, x: x if x.sum() > 0 else -x, "can't be traced as one graph.*values in `.*torch.compile"),
        (lambda self, x: x[x > 0], "a size that depends on values.*torch.compile"),
        (lambda self, x: 3, "returns no tensor"),
    ],
)
def test_what_no_graph_holds_is_refused(forward, message, capsys):
    state = {"mean": torch.zeros(3), "memory": [], "counts": {"calls": 0}, "centre": nn.Buffer(torch.zeros(3))}
    module = Module(forward, calls=0, dense=nn.Linear(3, 3), **state)
    module.turned, module.twin = module.dense.weight.t(), nn.Parameter(module.dense.bias.data)
    module.counter = itertools.count()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(BadFormatError, match=rf"from_torch\(Module\): .*{message}"):
        from_torch(module, torch.ones(2, 3))
    torch.testing.assert_close(module.state_dict(), before)
    assert (module.calls, module.memory, module.counts, module.mean.any()) == (0, [], {"calls": 0}, False)
    assert not capsys.readouterr().err


def test_bad_arguments_are_refused():
    for arguments, message in [
        ((torch.relu, torch.ones(2)), "takes a torch.nn.Module"),
        ((nn.LazyLinear(2), torch.ones(2, 2)), "its weight has no shape yet"),
        ((nn.Linear(2, 2, device="meta"), torch.ones(2, 2)), "meta device"),
        ((nn.ReLU(), torch.eye(2).to_sparse()), "input is sparse"),
        ((torch.compile(nn.ReLU(), backend="eager"), torch.ones(2)), "before torch.compile"),
        ((nn.ReLU(),), "needs an example"),
        ((nn.ReLU(), [torch.ones(2)]), "tensors in a list"),
        ((nn.Linear(2, 2).bfloat16(), torch.ones(2, 2)), r"its weight has the type torch.bfloat16.*\.float\(\)"),
    ]:
        with pytest.raises(BadFormatError, match=message):
            from_torch(*arguments)


def _training(epochs):
    torch.manual_seed(0)
    layers = [u.Transpose((2, 0, 1)), from_torch(small_cnn(nn.Dropout(0.2)), torch.zeros(1, 1, 8, 8))]
    return u.Training(u.load_dataset("digits"), layers, u.SoftmaxCrossEntropy(), epochs=epochs, batch_size=128, ema=0.5)


def test_a_snapshot_resumes_and_needs_no_pytorch(tmp_path):
    device, whole, resumed = open_backend("cpu"), _training(2), _training(2)
    whole.fit(device)
    _training(1).fit(device, out=tmp_path)
    resumed.fit(device, out=tmp_path, resume=True)
    assert_same_state(resumed.layers[1], whole.layers[1], tolerance=0)

    script = f"""if True:
        import sys
        sys.modules["torch"] = None
        from veles_lite.units import load_dataset, load_model
        model = load_model({str(tmp_path / "best.safetensors")!r}, "cpu")
        print(model.predict(load_dataset("digits").test.x[:5]).tolist())
        model.export({str(tmp_path / "model.onnx")!r})"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    module, x = small_cnn(nn.Dropout(0.2)).eval(), u.load_dataset("digits").test.x[:5]
    module.load_state_dict(u.load_model(tmp_path / "best.safetensors", "numpy").network().layers[1].state_dict())
    expected = module(torch.tensor(x).permute(0, 3, 1, 2)).softmax(1).detach().numpy()
    assert_close(np.array(json.loads(done.stdout)), expected)
    assert_close(u.load_model(tmp_path / "model.onnx", "numpy").predict(x), expected)


def test_a_snapshot_keeps_doubles(tmp_path):
    levels = nn.Buffer(1 - torch.tensor([1e-9, 2e-9], dtype=torch.float64))
    module = Module(
        lambda self, x: self.dense(x) * (1e9 * (1 - self.levels)).float(), dense=nn.Linear(2, 2), levels=levels
    )
    x = np.ones((4, 2), np.float32)
    training = u.Training(u.Dataset((x, x), (x, x)), from_torch(module, x), u.MeanSquaredError())
    training.initialize("numpy")
    training.save(tmp_path / "model.safetensors")
    model = u.load_model(tmp_path / "model.safetensors", "numpy")
    assert_close(model.predict(x), module(torch.tensor(x)).detach().numpy())
    assert_same_state(model.layers[0], module, tolerance=0)


def test_it_is_a_stage_of_a_pipeline():
    module, results = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout()).eval(), {}
    frames = {size: torch.randn(1, size, 7) for size in (5, 9, 6)}
    source = Source(frames, lambda size: frames[size].numpy())
    Pipeline(source, from_torch(module, torch.zeros(1, 1, 8, 8)), Sink(results.__setitem__)).run()
    for size, frame in frames.items():
        assert_close(results[size], module(frame[None])[0].detach().numpy())
