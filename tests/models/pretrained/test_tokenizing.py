"""Tokenizers, against what transformers makes of the same files."""

import numpy as np
import pytest
import transformers

from tests.models.pretrained.tiny import TEXTS, edit, saved
from veles_lite import BadFormatError
from veles_lite import units as u
from veles_lite.data.files import texts

ODD = ["The [X] cat <x> sat  <mask> [MASK]the", " <pad> Éa the[Y]the 中文", ("a the", "The [X] dog")]
CONFIG, MAP = "tokenizer_config.json", "special_tokens_map.json"


def check_tokens(folder, given=(*TEXTS, *ODD)):
    form, theirs = u.load_model(folder, "numpy").preprocessing.text, transformers.AutoTokenizer.from_pretrained(folder)
    ours = texts.tokenized(given, form)
    for text, row, length in zip(given, ours.padded, ours.lengths, strict=True):
        tokens = theirs(*[text] if isinstance(text, str) else text, truncation=True, max_length=form.max_length)
        assert (
            row[:length].tolist()
            == np.add(tokens.input_ids, np.multiply(tokens.get("token_type_ids", 0), 100)).tolist()
        )
    return theirs


@pytest.mark.parametrize(
    ("family", "files"),
    [
        ("Bert", {CONFIG: {"additional_special_tokens": ["[X]", "the"], "do_lower_case": False}}),
        ("Bert", {CONFIG: {"extra_special_tokens": {"image_token": "[Y]"}, "strip_accents": False}}),
        ("Bert", {CONFIG: {"cls_token": "[MASK]", "sep_token": "!", "unk_token": "[PAD]"}}),
        ("Bert", {CONFIG: {"model_input_names": ["input_ids", "attention_mask"], "tokenize_chinese_chars": False}}),
        ("Bert", {CONFIG: {"tokenizer_class": "DistilBertTokenizer"}}),
        ("Bert", {CONFIG: {"added_tokens_decoder": {"67": {"content": "the", "special": False, "normalized": True}}}}),
        ("Bert", {MAP: {"cls_token": "!", "additional_special_tokens": ["[X]"]}}),
        ("Bert", {MAP: {"cls_token": "!"}, CONFIG: {"added_tokens_decoder": {}}}),
        ("Bert", {"added_tokens.json": {"cat": 71, "[X]": 72}}),
        ("Roberta", {MAP: {"mask_token": {"content": "<mask>", "lstrip": True}}, CONFIG: {"add_prefix_space": True}}),
        ("Roberta", {CONFIG: {"cls_token": "</s>", "additional_special_tokens": ["<x>"]}}),
        ("GPT2", {CONFIG: {"add_bos_token": True, "pad_token": "<pad>"}}),
    ],
)
def test_settings_are_read_as_transformers_does(tmp_path, family, files):
    saved(tmp_path, family, num_hidden_layers=0)
    for file, settings in files.items():
        edit(tmp_path / file, **settings)
    check_tokens(tmp_path).save_pretrained(tmp_path)
    check_tokens(tmp_path)


def test_a_tokenizer_of_no_family_is_taken_as_it_is(tmp_path):
    saved(tmp_path, "Bert")[1].save_pretrained(tmp_path)
    edit(tmp_path / CONFIG, tokenizer_class="PreTrainedTokenizerFast", do_lower_case=False, cls_token="!")
    check_tokens(tmp_path)


def test_a_token_whose_number_cant_be_kept_is_refused(tmp_path):
    saved(tmp_path, "Bert")
    edit(tmp_path / "added_tokens.json", cat=90)
    with pytest.raises(BadFormatError, match="'cat' has the number 90, but its place is 71"):
        u.load_model(tmp_path, "numpy")


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_only_the_beginning_of_a_long_text_is_tokenized(tmp_path, family, monkeypatch):
    saved(tmp_path, family)
    long = [TEXTS[0] * 300, "the" * 3000 + " cat" * 900, " " * 5000 + TEXTS[2] * 99, ("a", TEXTS[2] * 99)]
    check_tokens(tmp_path, long)
    form, seen, tokenizer_of = u.load_model(tmp_path, "numpy").preprocessing.text, [], texts.tokenizer_of

    class Watched:
        def __init__(self, *arguments):
            self.real = tokenizer_of(*arguments)

        def __getattr__(self, name):
            return lambda given, **options: (
                seen.append(len("".join(given))) or getattr(self.real, name)(given, **options)
            )

    monkeypatch.setattr(texts, "tokenizer_of", Watched)
    texts.tokenized(["a," * 10**6] * 4, form)
    assert 0 < sum(seen) < 10_000
