"""Networks as people write them in PyTorch, to be exported."""

import torch
from torch import nn
from torch.nn import functional


def conv(channels, filters, kernel=3, stride=1, groups=1):
    return nn.Sequential(
        nn.Conv2d(channels, filters, kernel, stride, kernel // 2, groups=groups), nn.BatchNorm2d(filters)
    )


class ResidualNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.shortcut, self.head = conv(3, 4, 5, 2), conv(4, 6, 1, 2), nn.Linear(6, 5)
        self.block = nn.Sequential(conv(4, 6, stride=2), nn.ReLU(), conv(6, 6))

    def forward(self, x):
        x = functional.max_pool2d(self.stem(x).relu(), 3, 2, 1)
        x = (self.block(x) + self.shortcut(x)).relu()
        return self.head(torch.flatten(functional.adaptive_avg_pool2d(x, 1), 1))


class DepthwiseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv(3, 6, 1), nn.ReLU6(), conv(6, 6, 3, 2, 6), nn.Hardswish())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 6, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.SiLU(), nn.Dropout(), nn.Linear(6, 4))

    def forward(self, x):
        x = self.body((x - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.25)
        return self.head((x * self.gate(x)).mean((2, 3)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = conv(3, 4), conv(4, 5), nn.ConvTranspose2d(5, 4, 2, 2)
        self.head = nn.Conv2d(13, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        skip = functional.leaky_relu(self.down(x), 0.1)
        x = functional.elu(self.middle(functional.avg_pool2d(skip, 2)))
        smooth = functional.interpolate(x, size=skip.shape[2:], mode="bilinear")
        return functional.interpolate(self.head(torch.cat([skip, self.up(x), smooth], 1)), scale_factor=1.5)


class SegNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.back, self.head = conv(3, 4), conv(4, 5), conv(5, 4), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        full = self.first(x).tanh()
        half, outer = functional.max_pool2d(full, 2, return_indices=True)
        x, inner = functional.max_pool2d(self.second(half), 2, return_indices=True)
        x = self.back(functional.max_unpool2d(x, inner, 2, output_size=half.shape))
        return self.head(functional.max_unpool2d(x, outer, 2)).softmax(1)


class Classic(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.head = nn.Sequential(
            nn.Linear(4 * 5 * 4, 7), nn.LayerNorm(7), nn.GELU(), nn.Linear(7, 3), nn.LogSoftmax(1)
        )

    def forward(self, x):
        x = self.norm(functional.max_pool2d(self.conv(x), 2))
        return self.head(x.view(x.size(0), -1))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.conv = nn.Embedding(9, 3), nn.Conv1d(3, 4, 3, padding=1)
        self.gru, self.lstm = nn.GRU(4, 5, batch_first=True), nn.LSTM(4, 2, batch_first=True)
        self.head = nn.Linear(7, 1)

    def forward(self, tokens):
        x = self.conv(self.embedding(tokens).transpose(1, 2)).transpose(1, 2)
        return self.head(torch.cat([self.gru(x)[0][:, -1], self.lstm(x)[1][0][-1]], 1)).sigmoid()


NETS = {
    ResidualNet: (3, 20, 18),
    DepthwiseNet: (3, 7, 6),
    UNet: (3, 8, 6),
    SegNet: (3, 10, 12),
    Classic: (3, 12, 10),
    Tagger: (4, 3),
    Reader: (4,),
}


def example(kind, count):
    shape = (count, *NETS[kind])
    return torch.randint(9, shape) if kind is Reader else torch.randn(shape)


def exported(kind, path, dynamo, batch):
    """With random weights and statistics. A `batch` of None is free."""
    torch.manual_seed(0)
    net = kind().eval()
    for name, values in net.state_dict().items():
        if "running" in name or "norm" in name.lower():
            values.copy_(torch.rand(values.shape) + 0.5)
    free = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    options = {"input_names": ["x"], "dynamo": dynamo, "verbose": False} | ({} if batch else free)
    torch.onnx.export(net, (example(kind, batch or 2),), path, **options)
    return net
