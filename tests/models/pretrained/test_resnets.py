"""ResNets from their weights, folding, and fine-tuning."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from typer.testing import CliRunner

from benchmarks.torch_resnet import ResNet
from tests.backends import unavailable
from tests.data.test_image_files import PICTURE, save
from tests.models.pretrained.tiny import edit
from veles_lite import BadFormatError, VelesError
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.data.signature import Signature
from veles_lite.models import hub
from veles_lite.models.model import Model
from veles_lite.testing import assert_close
from veles_lite.units.networks.building import build_network

CONFIG = {"input_size": [3, 40, 40], "crop_pct": 0.9, "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}


def small(folder, architecture="resnet18", **settings):
    torch.manual_seed(0)
    net = ResNet(width=4, blocks=1, classes=5, **settings)
    net(torch.randn(4, 3, 40, 40))  # moves the running statistics
    safetensors.torch.save_file(net.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": architecture, "pretrained_cfg": CONFIG}))
    return net.eval(), folder / "model.safetensors"


def logits(net, pixels, mean, std):
    return net(torch.tensor((pixels - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)).detach()


@pytest.mark.parametrize("bottleneck", [False, True])
def test_a_local_file(tmp_path, bottleneck):
    (net, path), x = small(tmp_path, bottleneck=bottleneck), np.random.default_rng(0).random((3, 40, 40, 3))
    assert_close(u.load_model(path, "numpy").predict(x), logits(net, x, CONFIG["mean"], CONFIG["std"]).softmax(1))


def test_loading_needs_no_pytorch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from veles_lite.units import load_model\n"
    code += "print(load_model(sys.argv[1], 'numpy').layers[-1])"
    result = subprocess.run([sys.executable, "-c", code, small(tmp_path)[1]], capture_output=True, text=True)
    assert result.stdout == "fc (FullyConnected)\n"


def test_variants_that_would_be_wrong_are_refused(tmp_path):
    net, path = small(tmp_path, "resnet18d")
    with pytest.raises(BadFormatError, match="it is a resnet18d"):
        u.load_model(path, "numpy")
    for wrong, message in [
        ({"global_pool": "max"}, 'sets global_pool to "max"'),
        ({"label_names": ["a"]}, "names 1 classes"),
        ({"input_size": [3, 32]}, "sets input_size to"),
        ({"crop_mode": "squash"}, "sets crop_mode"),
        ({"stem_type": "deep"}, "sets stem_type"),
        ({"model_args": {"act_layer": "silu"}}, "sets act_layer .*units.from_torch"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": None} | wrong))
        with pytest.raises(BadFormatError, match=message):
            u.load_model(path, "numpy")
    (tmp_path / "config.json").unlink()
    safetensors.torch.save_file(net.state_dict() | {"layer1.0.se.fc1.weight": torch.ones(1)}, path)
    with pytest.raises(BadFormatError, match=r"'layer1.0.se.fc1.weight', which no plain model of its kind has"):
        u.load_model(path, "numpy")
    safetensors.torch.save_file(net.state_dict() | {"conv1.weight": torch.ones(4, 3, 3, 3)}, path)
    with pytest.raises(BadFormatError, match="its conv1 is 3×3, but in a plain ResNet it is 7×7"):
        u.load_model(path, "numpy")


def test_timms_names_by_number_and_a_model_without_a_head(tmp_path):
    net, path = small(tmp_path)
    edit(tmp_path / "config.json", label_names={"4": "owl", "0": "cat"}, model_args={"global_pool": "avg"})
    assert u.load_model(tmp_path, "numpy").classes == ("cat", "1", "2", "3", "owl")
    edit(tmp_path / "config.json", label_names=None, num_classes=0)
    net.fc, x = torch.nn.Identity(), np.random.default_rng(0).random((3, 40, 40, 3))
    safetensors.torch.save_file(net.state_dict(), path)
    assert_close(u.load_model(tmp_path, "numpy").predict(x), logits(net, x, CONFIG["mean"], CONFIG["std"]))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_timms_interpolation_is_honoured(tmp_path, interpolation):
    small(tmp_path)
    settings = CONFIG | {"interpolation": interpolation, "crop_pct": 1.0}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": settings}))
    model, noise = u.load_model(tmp_path, "numpy"), np.random.default_rng(0).integers(256, size=(90, 90, 3), dtype="u1")
    resized = Image.fromarray(noise).resize((40, 40), Image.Resampling[interpolation.upper()])
    assert np.array_equal(model.predict(Image.fromarray(noise)), model.predict(np.asarray(resized)[None]))


def test_timms_crop_is_met_to_the_pixel(tmp_path):
    """Its shorter side is floor(40 / 0.87) = 45, and the corner of 51 - 40 spare columns is round(5.5) = 6."""
    small(tmp_path)
    edit(tmp_path / "config.json", pretrained_cfg=CONFIG | {"crop_pct": 0.87})
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 103, 3), dtype="u1"))
    model, cropped = u.load_model(tmp_path, "numpy"), np.asarray(noise.resize((51, 45)))[2:42, 6:46]
    assert np.array_equal(model.predict(noise), model.predict(cropped[None]))


def test_a_misspelt_path_stays_off_the_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "download", lambda name, patterns: pytest.fail("went to the hub"))
    (tmp_path / "runs").mkdir()
    for name in ("runs/best", "rnus/best.safetensors"):
        with pytest.raises(BadFormatError, match="No such file"):
            u.load_model(name, "numpy")


@pytest.mark.sweep
def test_timms_resnet18_matches_pytorch(cpu):
    try:
        model = u.load_model("timm/resnet18.a1_in1k", cpu, batch_size=2)
    except VelesError as error:
        unavailable(str(error))
    net = ResNet().eval()
    net.load_state_dict(safetensors.torch.load_file(hub.download("timm/resnet18.a1_in1k", ["*"]) / "model.safetensors"))
    x, scaling = np.random.default_rng(0).random((2, 7, 7, 3)).repeat(32, 1).repeat(32, 2), model.preprocessing.inputs
    expected = logits(net, x, scaling.mean, scaling.deviation)
    ours = np.log(model.predict(x))
    assert np.abs(ours - expected.log_softmax(1).numpy()).max() < 1e-3
    assert np.abs(model.network()(scaling.apply(x), cpu, training=False) - expected.numpy()).max() < 1e-3


@pytest.mark.parametrize("frozen", [True, False])
def test_finetune(tmp_path, monkeypatch, frozen):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "cache"))
    for number in range(20):
        save(tmp_path / f"photos/{'ab'[number % 2]}/{number}.png", (PICTURE.T if number % 2 else PICTURE) + number)
    arguments = [f"data={tmp_path / 'photos'}", f"model={small(tmp_path)[1]}", f"frozen={frozen}", "epochs=2"]
    result = CliRunner().invoke(
        app, ["run", "finetune", *arguments, "--device", "numpy", "--out", str(tmp_path / "run")]
    )
    assert result.exit_code == 0
    before, after = (u.load_model(tmp_path / name, "numpy") for name in ("model.safetensors", "run/best.safetensors"))
    assert (after.classes, after.preprocessing.inputs) == (("a", "b"), before.preprocessing.inputs)
    assert after.preprocessing.images == replace(before.preprocessing.images, exact_resize=False)
    assert after.predict(tmp_path / "photos/a").shape == (10, 2)
    for ours, theirs in zip(after.layers[1:3], before.layers[:2], strict=True):
        same = [np.array_equal(array.read(), theirs.state()[name].read()) for name, array in ours.state().items()]
        assert same == [frozen] * len(same)


def test_batch_norm_is_folded_where_it_can_be(cpu, exact_sizes):
    layers = [u.Deconv(4, groups=2, bias=False), u.BatchNorm(), u.Dropout(), u.Conv(4, 1), u.Residual(u.BatchNorm())]
    network, x = u.Sequential(layers, u.FullyConnected(3), u.BatchNorm()), np.random.default_rng(0).random((5, 3, 3, 6))
    network(x, "numpy")
    model = Model(build_network([network]), u.MeanSquaredError(), Signature(x.shape[1:]), cpu, 8)
    assert_close(model.predict(x), network(x, training=False))
    (function,) = model.predictor.function.programs
    nodes = (node for group in function.executable.groups for node in group.nodes)
    scaled = {node.scope.owner.name for node in nodes if getattr(node.op, "name", "") == "multiply"}
    assert scaled == {"norm2"}, "only the norm whose input has another reader is left"


def test_prediction_packs_weights_once_and_follows_new_ones(kernel_device, exact_sizes):
    data = u.Dataset((np.random.default_rng(0).random((9, 4, 4, 2)), np.arange(9) % 2))
    training = u.Training(data, [conv := u.Conv(2, 4), u.Flatten()], u.SoftmaxCrossEntropy(), batch_size=4)
    training.initialize(kernel_device)
    assert not np.allclose(training.predict(data.train.x), 0.5)
    (function,) = training.as_model().predictor.function.programs
    (program,) = function.executable.programs([0])
    assert "pack" not in [launch.name for launch in program.launches]
    for tensor in conv.parameters():
        tensor.write(np.zeros(tensor.shape))
    assert np.allclose(training.predict(data.train.x), 0.5)
