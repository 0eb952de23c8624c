"""Tiny models of the kinds that people have in PyTorch, without dropout, so that two runs can be compared."""

from dataclasses import dataclass

import torch
import transformers
from torch import nn


@dataclass
class Case:
    """`module(*inputs)` gives one tensor of floats, and all inputs have the batch as their first axis."""

    module: nn.Module
    inputs: tuple


class Picking(nn.Module):
    """Passes its inputs by these keywords, and gives the logits."""

    def __init__(self, inner, *names, **settings):
        super().__init__()
        self.inner, self.names, self.settings = inner, names, settings

    def forward(self, *inputs):
        return self.inner(**dict(zip(self.names, inputs, strict=True)), **self.settings).logits


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 6, num_layers=2, batch_first=True, bidirectional=True), nn.Linear(12, 3)

    def forward(self, x):
        states, (last, _) = self.lstm(x)
        return self.head(states) + last[-1, :, None, :3]


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True)

    def forward(self, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.transformer(source, target, tgt_mask=mask, tgt_is_causal=True)


def _block(channels, filters):
    return nn.Sequential(nn.Conv2d(channels, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters), nn.ReLU(True))


class UNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.first, self.second = _block(3, width), _block(width, 2 * width)
        self.bottom, self.last = _block(2 * width, 2 * width), _block(2 * width, width)
        self.up, self.head = nn.ConvTranspose2d(4 * width, width, 2, stride=2), nn.Conv2d(width, 2, 1)

    def forward(self, x):
        fine = self.first(x)
        coarse = self.second(nn.functional.max_pool2d(fine, 2))
        bottom = self.bottom(nn.functional.max_pool2d(coarse, 2))
        joined = torch.cat([coarse, nn.functional.interpolate(bottom, scale_factor=2, mode="bilinear")], dim=1)
        return self.head(self.last(torch.cat([fine, self.up(joined)], dim=1)))


_ENCODER = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
_NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def _tokens(batch, length=7):
    """With a mask that pads all but the first sample."""
    return torch.randint(3, 40, (batch, length)), (torch.arange(length) < length - torch.arange(batch)[:, None]).long()


def lstm(batch):
    return Case(Tagger(), (torch.randn(batch, 4, 5),))


def transformer(batch):
    return Case(Translator(), (torch.randn(batch, 5, 8), torch.randn(batch, 4, 8)))


def unet(batch):
    return Case(UNet(), (torch.randn(batch, 3, 8, 12),))


def resnet(batch):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 24], depths=[1, 1], num_labels=3)
    model = transformers.ResNetForImageClassification(config)
    return Case(Picking(model, "pixel_values"), (torch.randn(batch, 3, 24, 24),))


def mobilenetv2(batch):
    sizes = dict(depth_multiplier=0.05, expand_ratio=2.0, output_stride=8, finegrained_output=False)
    config = transformers.MobileNetV2Config(classifier_dropout_prob=0.0, num_labels=3, **sizes)
    model = transformers.MobileNetV2ForImageClassification(config)
    layers = model.mobilenet_v2.layer
    model.mobilenet_v2.layer = nn.ModuleList([layers[0], layers[1], layers[2], layers[-1]])
    return Case(Picking(model, "pixel_values"), (torch.randn(batch, 3, 32, 32),))


def vit(batch):
    config = transformers.ViTConfig(image_size=12, patch_size=4, num_labels=3, **_ENCODER, **_NO_DROPOUT)
    model = transformers.ViTForImageClassification(config)
    return Case(Picking(model, "pixel_values"), (torch.randn(batch, 3, 12, 12),))


def bert(batch):
    config = transformers.BertConfig(vocab_size=40, max_position_embeddings=16, **_ENCODER, **_NO_DROPOUT)
    return Case(Picking(transformers.BertForMaskedLM(config), "input_ids", "attention_mask"), _tokens(batch))


def whisper(batch):
    sizes = dict(vocab_size=40, num_mel_bins=6, d_model=16, max_source_positions=5, max_target_positions=8)
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
    config = transformers.WhisperConfig(
        pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, **sizes
    )
    model = transformers.WhisperForConditionalGeneration(config)
    inputs = torch.randn(batch, 6, 10), _tokens(batch, 4)[0]
    return Case(Picking(model, "input_features", "decoder_input_ids", use_cache=False), inputs)


def llama(batch):
    config = transformers.LlamaConfig(vocab_size=40, num_key_value_heads=1, tie_word_embeddings=True, **_ENCODER)
    model = transformers.LlamaForCausalLM(config)
    return Case(Picking(model, "input_ids", "attention_mask", use_cache=False), _tokens(batch))


MODELS = {make.__name__: make for make in (lstm, transformer, unet, resnet, mobilenetv2, vit, bert, whisper, llama)}


def built(name, batch=3):
    """The same at each call, in training mode."""
    torch.manual_seed(0)
    case = MODELS[name](batch)
    case.module.train()
    return case
