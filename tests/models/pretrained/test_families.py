"""Pretrained transformers, against the transformers library."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from typer.testing import CliRunner

from tests.backends import unavailable
from tests.models.pretrained.tiny import ENCODER, TEXTS, edit, saved
from veles_lite import BadFormatError, VelesError
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.testing import assert_close

PHOTO = Image.fromarray(load_sample_image("china.jpg"))


def expected_of(result):
    if not hasattr(result, "logits"):
        return result.last_hidden_state[0].mean(0).numpy()
    return (result.logits[0].softmax(-1) if result.logits.shape[-1] > 1 else result.logits[0]).numpy()


def check_texts(model, twin, tokenizer, texts=TEXTS, finish=expected_of):
    for text, ours in zip(texts, model.predict(texts), strict=True):
        expected = finish(twin(**tokenizer(*[text] if isinstance(text, str) else text, return_tensors="pt")))
        assert_close(ours[: len(expected)], expected)


def check_photo(model, twin, processor):
    result, (ours,) = twin(**processor(PHOTO, return_tensors="pt")), model.predict(PHOTO)
    if hasattr(result, "logits"):
        return assert_close(np.log(ours), result.logits[0].log_softmax(0).numpy())
    vit = isinstance(twin, transformers.ViTModel)
    return assert_close(ours, (result.last_hidden_state[0, 0] if vit else result.pooler_output.ravel()).numpy())


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("Bert", "Model", {"hidden_act": "relu", "layer_norm_eps": 0.1}),
        ("Bert", "ForSequenceClassification", {"id2label": dict(enumerate("abc"))}),
        ("Bert", "ForTokenClassification", {}),
        ("DistilBert", "Model", {"sinusoidal_pos_embds": True}),
        ("DistilBert", "ForSequenceClassification", {}),
        ("Roberta", "Model", {}),
        ("Roberta", "ForSequenceClassification", {"num_labels": 1}),
        ("GPT2", "LMHeadModel", {}),
        ("GPT2", "LMHeadModel", {"tie_word_embeddings": False, "n_inner": 7, "activation_function": "gelu"}),
    ],
)
def test_texts(tmp_path, family, head, settings):
    twin, tokenizer = saved(tmp_path, family, head, **settings)
    check_texts(model := u.load_model(tmp_path, "numpy"), twin, tokenizer)
    assert "id2label" not in settings or model.classes == ("a", "b", "c")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_in_16_bits(tmp_path, dtype):
    twin, tokenizer = saved(tmp_path, "Bert", "Model")
    twin.to(dtype).save_pretrained(tmp_path)
    check_texts(u.load_model(tmp_path, "numpy"), twin.float(), tokenizer)
    tokenizer.save_pretrained(tmp_path)  # now from tokenizer.json
    check_texts(u.load_model(tmp_path / "model.safetensors", "numpy"), twin, tokenizer)


def test_on_every_backend(tmp_path, kernel_device):
    twin, tokenizer = saved(tmp_path, "Bert", "ForSequenceClassification", num_hidden_layers=1)
    check_texts(u.load_model(tmp_path, kernel_device), twin, tokenizer, [("the cat", "a dog!"), *TEXTS])


def test_robertas_positions_pass_over_a_pad_in_a_text(tmp_path, device):
    twin, tokenizer = saved(tmp_path, "Roberta", num_hidden_layers=1)
    check_texts(u.load_model(tmp_path, device), twin, tokenizer, ["the <pad> cat<pad><pad> sat", "<pad>", "a" * 68])


def test_shards_are_those_of_the_index(tmp_path):
    twin, tokenizer = saved(tmp_path, "Bert")
    stale = (tmp_path / "model.safetensors").rename(tmp_path / "stale")
    twin.save_pretrained(tmp_path, max_shard_size="6KB")
    tensors = {key: values + 1 for key, values in safetensors.numpy.load_file(stale).items()}
    safetensors.numpy.save_file(tensors, tmp_path / "model-00009-of-00009.safetensors")
    check_texts(u.load_model(tmp_path, "numpy"), twin, tokenizer)
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(BadFormatError, match="it lacks model-00002-of"):
        u.load_model(tmp_path, "numpy")
    edit(tmp_path / "model.safetensors.index.json", weight_map={"a": "../model.safetensors"})
    with pytest.raises(BadFormatError, match="files beside it"):
        u.load_model(tmp_path, "numpy")


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_a_token_classifier_gives_spans(tmp_path, family):
    twin, tokenizer = saved(tmp_path, family, "ForTokenClassification", id2label=dict(enumerate("abc")))
    found = u.load_model(tmp_path, "numpy").spans(TEXTS)
    for text, spans in zip(TEXTS, found, strict=True):
        tokens = tokenizer(text, return_tensors="pt", return_offsets_mapping=True)
        places, (chances, classes) = tokens.pop("offset_mapping")[0], twin(**tokens).logits[0].softmax(-1).max(-1)
        expected = [(a, b, text[a:b], "abc"[n]) for (a, b), n in zip(places.tolist(), classes, strict=True)]
        assert [span[:4] for span in spans] == expected[1:-1]
        assert_close([span.probability for span in spans], chances[1:-1])
    (lines := tmp_path / "lines.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    printed = CliRunner().invoke(app, ["predict", str(tmp_path), str(lines), "--device", "numpy", "--format", "jsonl"])
    rows = [json.loads(line) for line in printed.stdout.splitlines()]
    assert [(row["input"][-1], row["token"]) for row in rows] == [
        (n, s.token) for n in "123" for s in found[int(n) - 1]
    ]
    saved(tmp_path, family, "ForSequenceClassification")
    with pytest.raises(BadFormatError, match="doesn't classify the tokens"):
        u.load_model(tmp_path, "numpy").spans("a")


@pytest.mark.slow
def test_the_advice_for_another_family_works(tmp_path):
    config = transformers.MPNetConfig(**ENCODER | {"num_hidden_layers": 1}, vocab_size=30)
    transformers.MPNetModel(config).save_pretrained(tmp_path)
    with pytest.raises(BadFormatError, match=r"veles_lite.units.from_torch\(module, \*\*example\)"):
        u.load_model(tmp_path, "numpy")
    module, ids = transformers.AutoModel.from_pretrained(tmp_path), torch.randint(2, 30, (3, 9))
    layer = u.from_torch(module, input_ids=ids[:2, :5], attention_mask=torch.ones(2, 5, dtype=int))
    ours = layer({"input_ids": ids.numpy(), "attention_mask": np.ones((3, 9), int)}, "numpy", training=False)
    assert_close(ours["last_hidden_state"], module(ids).last_hidden_state.detach())


def test_a_masked_language_model_gives_embeddings(tmp_path):
    twin, tokenizer = saved(tmp_path, "Roberta", "ForMaskedLM")
    check_texts(u.load_model(tmp_path, "numpy"), twin.roberta, tokenizer, [*TEXTS, ("one", "two")])


def test_several_labels_each_get_a_sigmoid(tmp_path):
    twin, tokenizer = saved(tmp_path, "Bert", "ForSequenceClassification", problem_type="multi_label_classification")
    check_texts(u.load_model(tmp_path, "numpy"), twin, tokenizer, finish=lambda y: y.logits[0].sigmoid().numpy())


def as_sentence_model(folder, *modules, **pooling):
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": f"1_{kind}"} for kind in modules]
    (folder / "modules.json").write_text(
        json.dumps([{"type": "sentence_transformers.models.Transformer", "path": ""}, *listed])
    )
    edit(folder / "1_Pooling/config.json", **pooling)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [({"pooling_mode_cls_token": True}, lambda y: y[0]), ({"pooling_mode": "max"}, lambda y: y.max(0).values)],
)
def test_the_pooling_of_sentence_transformers(tmp_path, pooling, pool):
    twin, tokenizer = saved(tmp_path, "Bert")
    as_sentence_model(tmp_path, "Pooling", "Normalize", **pooling)

    def finish(result):
        return torch.nn.functional.normalize(pool(result.last_hidden_state[0]), dim=0).numpy()

    check_texts(u.load_model(tmp_path, "numpy"), twin, tokenizer, finish=finish)


def test_long_texts_are_cut_with_a_word(tmp_path, caplog):
    twin, tokenizer = saved(tmp_path, "Bert")
    as_sentence_model(tmp_path, "Pooling", pooling_mode_mean_tokens=True)
    edit(tmp_path / "sentence_bert_config.json", max_seq_length=9)
    check_texts(
        u.load_model(tmp_path, "numpy"), twin, lambda *a, **k: tokenizer(*a, **k, truncation=True, max_length=9)
    )
    assert "2 of 3 texts are cut to the model's 9 tokens" in caplog.text


def test_texts_come_back_in_their_order(tmp_path):
    _, tokenizer = saved(tmp_path, "Bert")
    model, texts = u.load_model(tmp_path, "numpy", batch_size=2), [*TEXTS, "a", TEXTS[2][:30]]
    assert_close(model.predict(np.array(texts)), [model.predict(text)[0] for text in texts])
    assert model.predict(texts, layer="block1").shape == (5, len(tokenizer(TEXTS[2]).input_ids), 12)
    with pytest.raises(BadFormatError, match="Text 1 is nan"):
        model.predict(["a", float("nan")])


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("ViT", "Model", {}),
        ("ViT", "ForImageClassification", {"num_labels": 5}),
        ("Dinov2", "Model", {"mlp_ratio": 2}),
        ("ResNet", "Model", {"layer_type": "basic"}),
        ("ResNet", "ForImageClassification", {"num_labels": 5}),
    ],
)
def test_images(tmp_path, family, head, settings):
    twin, processor = saved(tmp_path, family, head, **settings)
    check_photo(model := u.load_model(tmp_path, "numpy"), twin, processor)
    assert np.isfinite(model.predict(Image.new("RGB", (1, 3_000_000)))).all()


@pytest.mark.parametrize(("family", "left_out"), [("Dinov2", ["image_mean", "image_std"]), ("ResNet", ["size"])])
def test_a_processors_defaults_are_those_of_transformers(tmp_path, family, left_out):
    twin, processor = saved(tmp_path, family)
    file = tmp_path / "preprocessor_config.json"
    file.write_text(json.dumps({key: v for key, v in json.loads(file.read_text()).items() if key not in left_out}))
    check_photo(u.load_model(tmp_path, "numpy"), twin, type(processor).from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("family", "file", "settings"),
    [
        ("Bert", "config.json", {"position_embedding_type": "relative_key"}),
        ("Bert", "config.json", {"is_decoder": True}),
        ("Bert", "config.json", {"hidden_act": "silu"}),
        ("Bert", "config.json", {"window_size": 5}),
        ("Bert", "config.json", {"num_attention_heads": "3"}),
        ("Bert", "config.json", {"architectures": ["BertForQuestionAnswering"]}),
        ("Bert", "config.json", {"architectures": ["BertLMHeadModel"]}),
        ("Bert", "tokenizer_config.json", {"truncation_side": "left"}),
        ("Bert", "tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}),
        ("Bert", "1_Pooling/config.json", {"pooling_mode_lasttoken": True}),
        ("Bert", "config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
        ("Bert", "sentence_bert_config.json", {"query_length": 8}),
        ("Bert", "special_tokens_map.json", {"marks": ["a"]}),
        ("ViT", "preprocessor_config.json", {"default_to_square": False, "size": 24}),
        ("GPT2", "config.json", {"scale_attn_by_inverse_layer_idx": True}),
        ("GPT2", "generation_config.json", {"no_repeat_ngram_size": 2}),
        ("Dinov2", "config.json", {"use_swiglu_ffn": True}),
        ("ViT", "preprocessor_config.json", {"size": {"longest_edge": 24}}),
        ("ResNet", "config.json", {"downsample_in_bottleneck": True}),
    ],
)
def test_a_setting_that_isnt_honoured_is_refused_by_name(tmp_path, family, file, settings):
    saved(tmp_path, family)
    if family == "Bert":
        as_sentence_model(tmp_path, "Pooling", pooling_mode_mean_tokens=True)
    edit(tmp_path / file, **settings)
    with pytest.raises(BadFormatError, match=f"its {file} sets {next(iter(settings))} to"):
        u.load_model(tmp_path, "numpy")


def with_a_tensor(folder, change, key="embeddings.word_embeddings.weight"):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(tensors | {key: change(tensors[key])}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit(folder / "config.json", model_type="t5"), "model_type is 't5'.*from_torch"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=1), "weights have 'encoder.layer.1"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=10**9), "weights lack 'encoder.layer.2"),
        (lambda folder: (folder / "config.json").write_text("[" * 10**5), "config.json is damaged"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"12345678{"), "truncated or damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: with_a_tensor(folder, np.int8), "word_embeddings.weight holds int8"),
        (lambda folder: with_a_tensor(folder, lambda values: values[None]), "is 1×100×12, but must have 2 axes"),
        (lambda folder: with_a_tensor(folder, lambda values: values[:0]), "is 0×12"),
        (lambda folder: (folder / "vocab.txt").unlink(), "no tokenizer.json, nor vocab.txt"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer is damaged"),
        (lambda folder: as_sentence_model(folder, "Pooling", "LSTM"), "modules.json has Transformer, Pooling, LSTM"),
        (lambda folder: edit(folder / "adapter_config.json"), "Merge the adapter"),
    ],
)
def test_folders_that_are_wrong(tmp_path, spoil, message):
    saved(tmp_path, "Bert")
    spoil(tmp_path)
    with pytest.raises(BadFormatError, match=message):
        u.load_model(tmp_path, "numpy")


def test_it_needs_neither_pytorch_nor_transformers(tmp_path):
    saved(tmp_path, "Bert")
    code = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\n"
    code += "from veles_lite.units import load_model; print(load_model(sys.argv[1], 'numpy').predict(['a']).shape)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True).stdout == "(1, 12)\n"


def test_the_later_interface_of_tokenizers_is_refused(tmp_path, monkeypatch):
    saved(tmp_path, "Bert")
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(VelesError, match=r"needs tokenizers before 1, not 1\.0\.1"):
        u.load_model(tmp_path, "numpy")


def real(name, kind, device):
    try:
        return u.load_model(name, device), getattr(transformers, kind).from_pretrained(name).requires_grad_(False)
    except VelesError as error:
        return unavailable(str(error))


def test_minilm(cpu):
    model, twin = real(name := "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", cpu)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    check_texts(model, twin, tokenizer, finish=lambda y: (mean := expected_of(y)) / np.linalg.norm(mean))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"),
        ("dslim/bert-base-NER", "AutoModelForTokenClassification"),
        ("FacebookAI/roberta-base", "AutoModel"),
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    ],
)
def test_real_models_of_texts(cpu, name, kind):
    (model, twin), tokenizer = real(name, kind, cpu), transformers.AutoTokenizer.from_pretrained(name)
    check_texts(model, twin, tokenizer)
    if "gpt" in name:
        prompt = tokenizer(TEXTS[2], return_tensors="pt")
        expected = tokenizer.decode(twin.generate(**prompt, max_new_tokens=150)[0], skip_special_tokens=True)
        assert TEXTS[2] + "".join(model.generate(TEXTS[2], tokens=150)) == expected


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "kind", "processor"),
    [
        ("microsoft/resnet-50", "AutoModelForImageClassification", "ConvNext"),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification", "ViT"),
        ("facebook/dinov2-small", "AutoModel", "Bit"),
    ],
)
def test_real_models_of_images(cpu, name, kind, processor):
    check_photo(*real(name, kind, cpu), getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(name))
