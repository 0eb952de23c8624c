"""Exported files take images of any size, and so do imported ones, in tiles."""

import numpy as np
import onnx
import pytest
import tifffile

from tests.models.test_any_size import GLOBAL, LOCAL, conv, noise, small_tiles, trained  # noqa: F401
from tests.units.pipelines.conftest import results
from veles_lite import BadFormatError, Pipeline, Sink, Source, imread
from veles_lite.units import load_model

onnxruntime, torch = pytest.importorskip("onnxruntime"), pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


def runtime(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


@pytest.mark.parametrize("name", [*sorted(LOCAL.keys() - {"strided", "averaged"}), "group norm", "corners"])
def test_an_export_gives_what_predict_does_at_any_size(tmp_path, name, small_tiles):  # noqa: F811
    model = trained(LOCAL[name]() if name in LOCAL else [conv(4), GLOBAL[name]()]).as_model()
    model.export(path := tmp_path / "a.onnx")
    onnx.checker.check_model(path, full_check=True)
    again = load_model(path, "numpy")
    for size in [(16, 16), (9, 7), (67, 90)]:
        expected = model.predict(x := noise(2, *size, 2))
        np.testing.assert_allclose(runtime(path, x), expected, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(again.predict(x), expected, rtol=1e-4, atol=1e-4)


def test_a_graph_that_changes_with_the_size_stays_fixed(tmp_path, caplog):
    trained(LOCAL["strided"]()).as_model().export(path := tmp_path / "a.onnx")
    assert [size.dim_value for size in onnx.load(path).graph.input[0].type.tensor_type.shape.dim] == [0, 16, 16, 2]
    assert "takes only the size of training" in caplog.text


class UNet(nn.Module):
    def __init__(self, up, axes=2):
        super().__init__()
        convolution, pool = getattr(nn, f"Conv{axes}d"), getattr(nn, f"MaxPool{axes}d")
        self.first = nn.Sequential(convolution(1, 4, 3, padding=1, padding_mode="reflect"), nn.PReLU(4))
        self.inner, self.up = nn.Sequential(pool(4), convolution(4, 4, 3, padding=2, dilation=2)), up
        self.last = convolution(8, 2, 3, padding=1)

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.up(self.inner(x))], 1)).softmax(1)


def exported(tmp_path, net, axes=2):
    free = {"x": dict(enumerate(["batch", None, *"abc"[:axes]]))}
    del free["x"][1]
    example = torch.zeros(1, 1, *[16] * axes)
    torch.onnx.export(net.eval(), (example,), tmp_path / "a.onnx", input_names=["x"], dynamic_axes=free, dynamo=False)
    return load_model(tmp_path / "a.onnx", "numpy")


@pytest.mark.parametrize(
    ("up", "size", "is_tiled"),
    [
        (nn.ConvTranspose2d(4, 4, 4, 4), (130, 157), True),
        (nn.Upsample(scale_factor=4, mode="bicubic"), (160, 128), True),
        (nn.Sequential(nn.Conv2d(4, 64, 1), nn.PixelShuffle(4)), (130, 157), True),
        (nn.Upsample(scale_factor=4, mode="trilinear"), (12, 70, 81), True),
        (nn.Upsample(scale_factor=4, mode="bilinear", align_corners=True), (130, 157), False),
        (nn.Sequential(nn.InstanceNorm2d(4), nn.Upsample(scale_factor=4)), (130, 157), False),
    ],
    ids=["deconvolution", "bicubic", "shuffle", "volume", "corners", "norm"],
)
def test_pytorchs_file_is_padded_and_tiled(tmp_path, up, size, is_tiled, small_tiles):  # noqa: F811
    model, x = exported(tmp_path, net := UNet(up, len(size)), len(size)), noise(2, 1, *size)
    padded = np.pad(x, [(0, 0), (0, 0), *((0, -side % 4) for side in size)], "reflect")
    expected = net(torch.tensor(padded)).detach().numpy()[:, :, *map(slice, size)]
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-5)
    assert bool(model._route({"x": x}, model.layers[0].file.graph.outputs[0]).tiles) == is_tiled


@pytest.mark.parametrize("input_range", [None, (0, 255), (-1, 1)])
@pytest.mark.parametrize("axes", [0, 2])
def test_counts_in_a_pipeline_reach_the_file_as_pixels_do(tmp_path, axes, input_range):
    free = {"x": {2: "rows", 3: "columns"}} if axes else None
    example, file = (torch.zeros(1, 1, 8, 8),), tmp_path / "net.onnx"
    torch.onnx.export(nn.Conv2d(1, 2, 3, padding=1), example, file, input_names=["x"], dynamic_axes=free, dynamo=False)
    model, frame = load_model(file, "numpy", input_range=input_range), np.arange(64, dtype=np.uint8).reshape(8, 8)
    for stages in [model], [lambda x: 1.0 * x, model]:
        np.testing.assert_allclose(results([frame], *stages), model.predict(frame[None, None]), atol=1e-5)


def test_files_keep_their_size_and_depth_unless_it_is_a_classifier(tmp_path):
    model = exported(tmp_path, UNet(nn.Upsample(scale_factor=4)))
    images = [np.random.default_rng(0).integers(0, 4096, size, np.uint16) for size in [(21, 30), (8, 12)]]
    for number, image in enumerate(images):
        tifffile.imwrite(tmp_path / f"{number}.tif", image)
    for y, image in zip(model.predict(tmp_path), images, strict=True):
        np.testing.assert_allclose(y, model.predict(np.float32(image / 65535)[None, None])[0], atol=1e-6)
    for stage in (model, trained([conv()], (4, 4, 1)).as_model()):
        got = {}
        pipeline = Pipeline(Source(sorted(tmp_path.glob("*.tif")), imread), stage, Sink(got.__setitem__))
        pipeline.initialize("numpy")
        pipeline.run()
        for path, y in got.items():
            np.testing.assert_allclose(y, stage.predict(path)[0], rtol=1e-5)
        assert len(got) == 2
    classifier = exported(tmp_path, nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    with pytest.raises(BadFormatError, match="give their sizes"):
        classifier.predict(tmp_path / "0.tif")
