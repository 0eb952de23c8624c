"""Options, sizes that change, and what is left to PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.backends import open_backend
from tests.torch.compiling.comparing import assert_same, check, check_loop, compiled, step, weights
from veles_lite import BadFormatError
from veles_lite.torch.compiling import passes, segments


@torch.library.custom_op("veles_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(2 * x.detach().numpy())


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda context, gradient: 2 * gradient)


@pytest.fixture
def compilations(monkeypatch):
    seen, real = [], passes.Passes.compile
    monkeypatch.setattr(passes.Passes, "compile", lambda *arguments: seen.append(real(*arguments)))
    return seen


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"devise": "cpu"}}, "no option 'devise'.*Did you mean 'device'"),
        ({"options": {"precision": "half"}}, "precision"),
        ({"options": {"device": "tpu"}}, "no device 'tpu'"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_an_unknown_setting_raises(settings, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(torch.sin, backend="veles", **settings)(torch.ones(2))


def test_the_precision_is_that_of_products():
    x, w = torch.randn(8, 32), torch.randn(32, 16)
    assert_same(compiled(torch.matmul, precision="bfloat16")(x, w), x.bfloat16().float() @ w.bfloat16().float())
    big = torch.tensor([1e8, 1.0])
    assert compiled(lambda x: x[0] + x[1] - x[0], precision="float64")(big) == 1


def test_doubles_keep_their_digits():
    check(nn.Sequential(nn.Linear(4, 3), nn.Tanh()).double(), torch.randn(5, 4).double(), tolerance=1e-12)


@pytest.mark.parametrize("inside", [True, False])
def test_autocast_gives_pytorchs_types(inside):
    def function(x, w):
        hidden = (x @ w).relu()
        wide = hidden.float().add_(1)
        with torch.autocast("cpu", enabled=False):
            exact = x @ w
        return hidden, wide, exact

    def casting(function, *arguments):
        with torch.autocast("cpu"):
            return function(*arguments)

    x, w = torch.randn(5, 8), weights(8, 3)
    if inside:
        check(lambda x, w: casting(function, x, w), x, w, tolerance=1e-2)
    else:
        check_loop(lambda function, *arguments: step(casting, function, *arguments), function, x, w, tolerance=1e-2)
        assert_same(casting(compiled(function), x, w)[2], x @ w)


def test_what_the_table_lacks_runs_in_pytorch_with_one_line(lines):
    def function(x, w):
        (hidden, top), row = (x.clone() @ w).max(dim=1), x[0]
        with torch.no_grad():
            scale = doubled(hidden)
        x += 1
        return doubled(hidden * scale).sin() + row[top]

    def loop(function, x, w):
        return step(function, x, w), step(function, x, w)

    check_loop(loop, function, torch.randn(3, 4), weights(4, 2), fullgraph=False)
    assert lines() == ["PyTorch runs 2 of a graph's 11 operations: veles_tests::doubled (2)."]


def test_fullgraph_refuses_what_pytorch_would_run():
    with pytest.raises(BadFormatError, match=r"can't take veles_tests::doubled\. Without fullgraph=True"):
        compiled(lambda x: doubled(x.sin()))(torch.ones(3))


def test_a_graph_break_is_no_trouble():
    def function(x, w):
        with torch.no_grad():
            scale = (x @ w).abs().max()
            if scale > 0.1:
                scale = scale + 1
        return (x[x[:, 0] > 0] @ w) / scale

    check(function, torch.randn(9, 4), weights(4, 2), fullgraph=False)


def test_a_switch_of_the_grad_mode_lasts():
    def function(w):
        before = w.sin()
        torch.set_grad_enabled(False)
        return before, w.cos()

    def loop(function, w):
        with torch.enable_grad():
            return function(w), torch.is_grad_enabled()

    check_loop(loop, function, weights(3))


def test_a_graph_may_train_inside_no_grad():
    def loop(function, w):
        with torch.no_grad():
            y, is_enabled = function(w), torch.is_grad_enabled()
        return step(lambda: y), is_enabled

    def function(w):
        with torch.enable_grad():
            return w.sin()

    check_loop(loop, function, weights(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x * 2) + x,
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x * 2]) + 1,
        lambda x: (x.half() * 2).float().sin(),
        lambda x: nn.functional.embedding(torch.tensor([1, 1]), x * 2, sparse=True).sin().detach(),
        lambda x: (x * 2).unsqueeze_(0).sin(),
    ],
)
def test_other_things_that_pytorch_runs(function, lines):
    check(function, weights(3, 4), fullgraph=False)
    assert len(lines()) == 1


def test_pytorchs_own_errors_stay():
    with pytest.raises(IndexError, match="out of range"):
        compiled(nn.Embedding(4, 2))(torch.tensor([1, 4]))


def test_tensors_may_be_empty():
    check(lambda none, x, w: (torch.cat([none, x]) * w, x[:0] + 1), torch.ones(0), torch.randn(3), weights(3))
    check(lambda x, w: ((x @ w).sum(), (w * 2)[:0]), torch.ones(0, 3), weights(3), fullgraph=False)


@pytest.mark.parametrize("norm_first", [False, True])
def test_attention_predicts_by_its_fused_operators(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0, "gelu", batch_first=True, norm_first=norm_first).eval()
    padding, later = torch.arange(4) > torch.tensor([[3], [1]]), torch.ones(4, 4, dtype=bool).triu(1)

    def function(x):
        attended = layer.self_attn(x, x, x, padding), layer.self_attn(x, x, x, need_weights=False)[0]
        return layer(x, src_key_padding_mask=padding), layer(x, later, padding), attended

    with torch.no_grad():
        check(function, torch.randn(2, 4, 8), device="numpy")


@pytest.mark.parametrize("dynamic", [None, True])
def test_each_size_is_compiled_once(dynamic, compilations):
    def loop(function, x, w):
        return [step(function, x[:rows], w) for rows in (5, 3, 4, 3, 1, 5)]

    def function(x, w):
        return nn.functional.layer_norm(x.view(len(x) * 2, -1), [2], eps=1e-3) @ w / len(x), len(x) + 1

    check_loop(loop, function, torch.randn(5, 4), weights(2, 3), dynamic=dynamic)
    assert len(compilations) <= 5


def test_a_number_that_keeps_changing_is_data(compilations):
    def loop(function, w):
        return [step(function, w, 0.1 * turn) for turn in range(1, 12)]

    check_loop(loop, lambda w, heat: (w / heat).softmax(0) * (1 - heat), weights(4))
    assert len(compilations) == 2


def test_ever_new_sizes_are_compiled_once_they_recur(compilations, lines, monkeypatch):
    monkeypatch.setattr(segments, "FORMS_AT_ONCE", 2)
    function = compiled(lambda x: x.sin(), "numpy", fullgraph=False, dynamic=True)
    for size in range(2, 9):
        assert_same(function(torch.ones(size)), torch.ones(size).sin())
    assert (len(compilations), len(lines())) == (2, 1)
    for _ in range(segments.CALLS_BEFORE_COMPILING):
        function(torch.ones(8))
    assert len(compilations) == 3


def test_recurrent_layers_come_through_in_any_thread():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(check, nn.GRU(3, 4), torch.randn(5, 2, 3)).result()


def test_other_backends_still_get_no_recurrent_layers():
    layer = nn.LSTM(3, 4)
    compiled(layer, "numpy")(torch.ones(5, 3))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)(torch.ones(5, 3))


def test_on_a_cpu_nothing_is_copied_and_pytorchs_threads_work(monkeypatch):
    device, model, x = open_backend("cpu"), nn.Linear(300, 300), torch.randn(200, 300)
    torch.set_num_threads(2)
    forward, gradients = compiled(model, device), []
    model.weight.register_hook(lambda gradient: gradients.append(gradient.data_ptr()))
    forward(x).sum().backward()
    model.zero_grad()
    for name in "upload", "download", "allocate", "submit":
        monkeypatch.setattr(device, name, None)
    forward(x).sum().backward()
    assert gradients == [model.weight.grad.data_ptr()] * 2
    assert_same(model.weight.grad, x.sum(0).expand(300, -1), 1e-4)


@pytest.mark.parametrize("label", ["opencl", "cuda"])
def test_only_weights_that_have_changed_are_sent(label, monkeypatch):
    device, model, sent = open_backend(label), nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)), []
    forward = compiled(model, device, dynamic=True)
    monkeypatch.setattr(
        device, "upload", lambda to, values, real=device.upload: sent.append(values.size) or real(to, values)
    )
    step(forward, torch.randn(2, 5))
    sent.clear()
    model[1].weight.data[0, 0] = 9
    for x in torch.randn(2, 5), torch.randn(4, 5):
        assert_same(step(forward, x), model(x))
    assert (sent.count(5 * 7), sent.count(7 * 3)) == (0, 1)
