"""Writing text."""

import pickle

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from typer.testing import CliRunner

from tests.models.pretrained.tiny import edit, saved
from veles_lite import BadFormatError, ops
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.models.generation import sampler
from veles_lite.workflows.char_lstm import pieces_of

VERSE = "the quick brown fox jumps over a lazy dog. "


def greedy(twin, tokenizer, prompt, count, **settings):
    tokens = tokenizer(prompt or tokenizer.bos_token, return_tensors="pt")
    written = twin.generate(**tokens, max_new_tokens=count, **settings)[0, tokens.input_ids.shape[1] :]
    return written.tolist(), tokenizer.decode(written, skip_special_tokens=True)


def test_greedy_text_is_that_of_transformers(tmp_path, device):
    twin, tokenizer = saved(tmp_path, "GPT2", "LMHeadModel", n_layer=1, tie_word_embeddings=False)
    model = u.load_model(tmp_path, device)
    for prompt in (VERSE, "", "é"):
        tokens, expected = greedy(twin, tokenizer, prompt, 25)
        assert len({*tokens}) > 3 and "".join(model.generate(prompt, tokens=25)) == expected


def test_it_stops_at_the_end_token_and_the_command_streams(tmp_path):
    twin, tokenizer = saved(tmp_path, "GPT2", "LMHeadModel", tie_word_embeddings=False)
    tokens, _ = greedy(twin, tokenizer, "a", 20)
    last = max(map(tokens.index, tokens))
    edit(tmp_path / "generation_config.json", eos_token_id=tokens[last])
    result = CliRunner().invoke(app, ["generate", str(tmp_path), "a", "--device", "numpy"])
    assert result.stdout == f"a{tokenizer.decode(tokens[:last])}\n".replace("\r\n", "\n")


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7, "max_new_tokens": 12},
        {"do_sample": True, "top_k": 1, "max_length": 12},
        {"do_sample": True, "top_p": 1e-6, "temperature": 3.0, "max_new_tokens": 12},
        {"eos_token_id": [0, *range(150, 200)], "max_new_tokens": 40},
    ],
)
def test_a_generation_config_is_honoured(tmp_path, settings):
    twin, tokenizer = saved(tmp_path, "GPT2", "LMHeadModel", n_layer=1, tie_word_embeddings=False)
    twin.generation_config.update(**settings)
    twin.save_pretrained(tmp_path)
    written = twin.generate(**tokenizer("the", return_tensors="pt"))[0, 1:].tolist()
    expected = tokenizer.decode([token for token in written if token not in settings.get("eos_token_id", ())])
    assert "".join(u.load_model(tmp_path, "numpy").generate("the")) == expected


def test_a_model_that_samples_does_so_unless_told_otherwise(tmp_path):
    twin, tokenizer = saved(tmp_path, "GPT2", "LMHeadModel", n_layer=1, tie_word_embeddings=False)
    edit(tmp_path / "generation_config.json", do_sample=True, temperature=2.0)
    model = u.load_model(tmp_path, "numpy")
    drawn = [
        [*model.generate("a", tokens=9, **options)] for options in ({}, {"temperature": 2, "top_k": 50}, {"seed": 1})
    ]
    assert drawn[0] == drawn[1] != drawn[2]
    assert "".join(model.generate("a", tokens=9, temperature=0)) == greedy(twin, tokenizer, "a", 9)[1]


@pytest.mark.parametrize(
    ("spelling", "decoder"),
    [("▁{}", decoders.Metaspace()), ("{}", decoders.WordPiece()), ("{}</w>", decoders.BPEDecoder())],
)
def test_the_pieces_keep_their_spaces(tmp_path, spelling, decoder):
    twin, _ = saved(tmp_path, "GPT2", "LMHeadModel", n_layer=1, tie_word_embeddings=False)
    words = {spelling.format(f"w{number}"): number for number in range(261)}
    tokenizer = Tokenizer(models.WordLevel(words, prompt := spelling.format("w5")))
    tokenizer.decoder = decoder
    transformers.TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    expected = tokenizer.decode(twin.generate(torch.tensor([[5]]), max_new_tokens=6)[0].tolist())
    assert expected.count(" ") == 6
    assert "w5" + "".join(u.load_model(tmp_path, "numpy").generate(prompt, tokens=6)) == expected


def test_draws_follow_top_p():
    scores, choose = np.log([1.0, 5, 1, 3]), sampler(1.0, None, seed=0, top_p=0.7)
    assert np.allclose(np.bincount([choose(scores) for _ in range(4000)]) / 4000, [0, 5 / 8, 0, 3 / 8], atol=0.02)


def test_generations_that_overlap_keep_their_own_caches(tmp_path, cpu):
    saved(tmp_path, "GPT2", "LMHeadModel", n_layer=1, tie_word_embeddings=False)
    model, pieces = u.load_model(tmp_path, cpu), {"one": [], "another": []}
    streams = {prompt: model.generate(prompt, tokens=20) for prompt in pieces}
    for _ in range(20):
        for prompt, stream in streams.items():
            pieces[prompt].append(next(stream, ""))
    assert all("".join(own) == "".join(model.generate(prompt, tokens=20)) for prompt, own in pieces.items())


def test_a_pickled_model_writes_the_same(tmp_path):
    saved(tmp_path, "GPT2", "LMHeadModel", n_layer=1, tie_word_embeddings=False)
    model = u.load_model(tmp_path, "numpy")
    assert [*model.generate(VERSE, tokens=9)] == [*pickle.loads(pickle.dumps(model)).generate(VERSE, tokens=9)]


class OwnAttention(u.Layer):
    def forward(self, x):
        return x + ops.attention(x[:, None], x[:, None], x[:, None], causal=True)[:, 0]


@pytest.mark.parametrize(
    "middle",
    [
        lambda: [u.LearnedPositions(12), u.TransformerBlock(2, causal=True)],
        lambda: [u.SinusoidalPositions(), u.Residual(u.MultiHeadAttention(2, causal=True, rotary=True))],
        lambda: [u.LSTM(24), OwnAttention()],
    ],
    ids=["cached", "rotary", "computed anew"],
)
def test_a_model_of_characters_writes_on_past_its_window(middle, caplog):
    data = pieces_of(VERSE * 30, 12)
    layers = [u.Embedding(len(data.classes), 24), middle(), u.FullyConnected(len(data.classes))]
    training = u.Training(data, layers, u.SoftmaxCrossEntropy(), u.Adam(0.01), epochs=40, monitor="validation_loss")
    training.fit("numpy")
    assert "".join(training.as_model().generate(VERSE[:15], tokens=71)) == (2 * VERSE)[15:]
    assert "sees only the last 12" in caplog.text
    with pytest.raises(BadFormatError, match="The prompt has 'Q'"):
        training.as_model().generate("Q")


def test_draws_follow_the_temperature_and_top_k():
    scores, choose = np.log([1.0, 9, 0.5, 4]), sampler(2.0, 3, seed=0)
    assert np.allclose(np.bincount([choose(scores) for _ in range(6000)]) / 6000, [1 / 6, 3 / 6, 0, 2 / 6], atol=0.02)


def test_draws_from_all_tokens_and_from_extreme_scores():
    scores, choose = np.array([0, -np.inf, np.log(3), -np.inf], np.float32) + 1000, sampler(1.0, None, seed=0)
    assert np.allclose(np.bincount([choose(scores) for _ in range(4000)]) / 4000, [1 / 4, 0, 3 / 4], atol=0.02)
    assert sampler(1e-60, None, seed=0)(scores * 9) == 2
    assert choose(np.array([0, np.inf, 1], np.float32)) == 1


def test_seeds_and_mistakes(tmp_path):
    saved(tmp_path / "gpt", "GPT2", "LMHeadModel")
    saved(tmp_path / "bert", "Bert")
    model = u.load_model(tmp_path / "gpt", "numpy")
    first, again, other = ("".join(model.generate("a", tokens=9, temperature=1, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    for settings, message in [({"top_k": 5}, "Set a temperature"), ({"tokens": 0}, "tokens must be")]:
        with pytest.raises(BadFormatError, match=message):
            model.generate("a", **settings)
    with pytest.raises(BadFormatError, match="can't write"):
        u.load_model(tmp_path / "bert", "numpy").generate("a")
