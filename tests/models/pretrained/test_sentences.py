"""Folders that sentence-transformers saves, against that library."""

import pytest
import torch

from tests.models.pretrained.tiny import TEXTS, edit, saved
from veles_lite import BadFormatError
from veles_lite import units as u
from veles_lite.testing import assert_close

pytestmark = pytest.mark.slow  # the library takes seconds to import


@pytest.fixture(scope="module")
def library():
    import sentence_transformers

    return sentence_transformers


def encoder(folder, family="Bert", head="Model", **settings):
    saved(folder, family, head, **settings)[1].save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "pooling", "more", "settings"),
    [
        ("Bert", "mean", lambda own: [], {}),
        ("DistilBert", "cls", lambda own: [own.Normalize()], {"truncate_dim": 5}),
        ("Roberta", ("mean", "cls"), lambda own: [], {"prompts": {"q": "the: "}, "default_prompt_name": "q"}),
        ("Bert", ("max", "mean"), lambda own: [own.Dense(24, 7), own.Dense(7, 6, False, None), own.Normalize()], {}),
    ],
)
def test_embeddings(tmp_path, library, family, pooling, more, settings):
    own = library.sentence_transformer.modules
    modules = [
        own.Transformer(encoder(tmp_path / "base", family), max_seq_length=30),
        own.Pooling(12, pooling),
        *more(own),
    ]
    library.SentenceTransformer(modules=modules, **settings).save(
        str(folder := tmp_path / "saved"), create_model_card=False
    )
    edit(folder / "sentence_bert_config.json", do_lower_case=family == "Roberta")
    model, texts = u.load_model(folder, "numpy"), [*TEXTS, "  The cat "]
    assert_close(model.predict(texts), expected := library.SentenceTransformer(str(folder)).encode(texts))
    assert_close(model.predict(texts, layer="features"), expected)


@pytest.mark.parametrize("activation", [None, torch.nn.Identity(), torch.nn.Tanh()])
def test_cross_encoders(tmp_path, library, activation):
    base = encoder(tmp_path / "base", head="ForSequenceClassification", num_labels=1)
    (theirs := library.CrossEncoder(base, activation_fn=activation)).save(
        str(tmp_path / "saved"), create_model_card=False
    )
    pairs = [(TEXTS[0], text) for text in TEXTS[:2]]
    assert_close(u.load_model(tmp_path / "saved", "numpy").predict(pairs)[:, 0], theirs.predict(pairs))


def test_a_prompt_that_the_pool_is_to_leave_out_is_refused(tmp_path, library):
    theirs = library.SentenceTransformer(encoder(tmp_path / "base"), prompts={"q": "a"}, default_prompt_name="q")
    theirs.set_pooling_include_prompt(False)
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    with pytest.raises(BadFormatError, match="sets include_prompt to false"):
        u.load_model(tmp_path / "saved", "numpy")
