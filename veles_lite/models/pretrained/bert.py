"""BERT, RoBERTa and DistilBERT, with their heads, or as models of sentence-transformers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from veles_lite.data.preprocessing import Preprocessing, TextFormat
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError
from veles_lite.models.pretrained.folder import Folder, Pretrained, filled
from veles_lite.models.pretrained.heads import ACTIVATIONS, Head, require_an_encoder
from veles_lite.models.pretrained.sentences import Sentences
from veles_lite.models.pretrained.tokenizing import read_tokenizer
from veles_lite.units.layers.activations import Relu, Tanh
from veles_lite.units.layers.attention import TransformerBlock
from veles_lite.units.layers.embedding import Embedding, PairEmbedding
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.positions import LearnedPositions, UnpaddedPositions
from veles_lite.units.layers.randomness import Dropout
from veles_lite.units.layers.tokens import FirstStep
from veles_lite.units.losses.elementwise import MeanSquaredError
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.blocks import Merge
from veles_lite.units.networks.network import LayerLike

_BERT_PARTS = (
    "attention.self.query attention.self.key attention.self.value attention.output.dense attention.output.LayerNorm "
    "intermediate.dense output.dense output.LayerNorm"
)
_DISTILBERT_PARTS = (
    "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
    "ffn.lin1 ffn.lin2 output_layer_norm"
)


@dataclass(frozen=True)
class _Encoder:
    blocks: int
    block_settings: dict[str, Any]
    block_keys: tuple[str, str]
    """Where the blocks are among the weights, and the names of their parts."""
    head_keys: tuple[str, str]
    head_activation: type[Layer]
    head_dropout: float
    pad: int | None = None
    """RoBERTa numbers its positions from this token's number on."""


def load_bert(folder: Folder) -> Pretrained:
    config = folder.config
    family = "bert" if folder.kind == "bert" else "roberta"
    config.require(position_embedding_type="absolute")
    config.ignore("hidden_size type_vocab_size directionality pooler_*")  # the weights tell these
    block = {
        "heads": config.take("num_attention_heads", 12),
        "hidden": config.take("intermediate_size", 3072),
        "activation": config.choose("hidden_act", ACTIVATIONS, "gelu"),
        "dropout": (dropout := config.take("hidden_dropout_prob", 0.1)),
        "attention_dropout": config.take("attention_probs_dropout_prob", 0.1),
        "epsilon": config.take("layer_norm_eps", 1e-12),
    }
    head = ("pooler.dense", "classifier") if family == "bert" else ("classifier.dense", "classifier.out_proj")
    pad = None if family == "bert" else config.take("pad_token_id", 1)
    folder.prefix, blocks = f"{family}.", config.take("num_hidden_layers", 12)
    keys, head_dropout = ("encoder.layer", _BERT_PARTS), config.take("classifier_dropout", float(dropout))
    return _load(folder, _Encoder(blocks, block, keys, head, Tanh, head_dropout, pad))


def load_distilbert(folder: Folder) -> Pretrained:
    config, folder.prefix = folder.config, "distilbert."
    config.ignore("dim qa_dropout tie_weights_ sinusoidal_pos_embds")  # the weights hold the positions either way
    block = {
        "heads": config.take("n_heads", 12),
        "hidden": config.take("hidden_dim", 3072),
        "activation": config.choose("activation", ACTIVATIONS, "gelu"),
        "dropout": config.take("dropout", 0.1),
        "attention_dropout": config.take("attention_dropout", 0.1),
        "epsilon": 1e-12,
    }
    keys, head = ("transformer.layer", _DISTILBERT_PARTS), ("pre_classifier", "classifier")
    blocks, head_dropout = config.take("n_layers", 6), config.take("seq_classif_dropout", 0.2)
    return _load(folder, _Encoder(blocks, block, keys, head, Relu, head_dropout))


def _load(folder: Folder, encoder: _Encoder) -> Pretrained:
    config, sentences = folder.config, Sentences(folder)
    head = Head.of(
        config, ["Model", "ForMaskedLM", "ForPreTraining"], "ForSequenceClassification", "ForTokenClassification"
    )
    head = replace(head, kind="") if sentences.pools else head
    require_an_encoder(config)
    config.ignore("vocab_size *_token_id tie_word_embeddings")
    positions = config.take("max_position_embeddings", 512) - (0 if encoder.pad is None else encoder.pad + 1)
    config.finish()
    tokenizer = read_tokenizer(folder, positions, lowers=sentences.lowers)
    max_length = min(positions, sentences.max_length or tokenizer.max_length)
    embedding, features, pair_offset = _embedding(folder, encoder, tokenizer.gives_types)
    layers: list[LayerLike] = [*embedding]
    for number in range(encoder.blocks):
        state = folder.block_state(f"{encoder.block_keys[0]}.{number}", encoder.block_keys[1].split())
        layers.append(filled(TransformerBlock(**encoder.block_settings, norm="post"), **state))
    loss: Loss = MeanSquaredError()
    classes = None
    if head.kind:
        ending = _head(folder, encoder, head)
        scores = ending[-1]
        assert isinstance(scores, FullyConnected)
        activation = sentences.after_the_scores(scores.outputs)
        if not activation:
            loss, classes = head.loss_and_classes(folder, scores)
        layers += [*ending, *activation]
    else:
        layers += sentences.embedding(features)
    folder.drop("*.position_ids *.token_type_ids pooler.* cls.* lm_head.* vocab_*")
    if sentences.pools:
        folder.drop("classifier.* pre_classifier.*")
    preprocessing = Preprocessing(
        text=TextFormat(tokenizer.described, max_length, pair_offset, prompt=sentences.prompt)
    )
    return Pretrained(layers, loss, Signature((max_length,), True, classes=classes, preprocessing=preprocessing))


def _head(folder: Folder, encoder: _Encoder, head: Head) -> list[Layer]:
    if head.kind == "ForTokenClassification":
        return [Dropout(encoder.head_dropout, name="features"), folder.dense("classifier", "head")]
    hidden = folder.dense(encoder.head_keys[0], "pooler"), encoder.head_activation()
    return [
        FirstStep(name="features"),
        *hidden,
        Dropout(encoder.head_dropout),
        folder.dense(encoder.head_keys[1], "head"),
    ]


def _embedding(folder: Folder, encoder: _Encoder, gets_types: bool) -> tuple[list[LayerLike], int, int]:
    """Also its number of features, and what is added to the tokens of a pair's second text."""
    words = folder.take("embeddings.word_embeddings.weight", 2)
    places = folder.take("embeddings.position_embeddings.weight", 2)
    key = "embeddings.token_type_embeddings.weight"
    types = folder.take(key, 2) if key in folder.tensors else places[:1] * 0
    if types.shape[1] != places.shape[1]:
        raise BadFormatError(f"its {key} has {types.shape[1]} features, but its positions have {places.shape[1]}.")
    if len(types) > 1:
        embedding: Layer = filled(PairEmbedding(*words.shape, name="embedding"), weights=words, segments=types[:2])
    else:
        embedding, places = filled(Embedding(*words.shape, name="embedding"), weights=words), places + types
    pair_offset = len(words) if gets_types and len(types) > 1 else 0
    first: list[LayerLike]
    if (pad := encoder.pad) is None:
        first = [embedding, filled(LearnedPositions(len(places), name="positions"), weights=places)]
    else:
        positions = UnpaddedPositions(len(places) - pad - 1, places.shape[1], sorted({pad, pad + pair_offset}))
        first = [Merge(embedding, filled(positions, weights=places[pad:]))]
    norm = folder.norm("embeddings.LayerNorm", encoder.block_settings["epsilon"], "embedding_norm")
    return [*first, norm, Dropout(encoder.block_settings["dropout"])], words.shape[1], pair_offset
