"""BERT, RoBERTa and DistilBERT, with their heads, or with the pooling of sentence-transformers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from veles_lite.data.preprocessing import Preprocessing, TextFormat
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError
from veles_lite.models.pretrained.config import Config
from veles_lite.models.pretrained.folder import Folder, Pretrained, filled
from veles_lite.models.pretrained.heads import ACTIVATIONS, Head, require_an_encoder
from veles_lite.models.pretrained.tokenizing import read_tokenizer
from veles_lite.units.layers.activations import Relu, Tanh
from veles_lite.units.layers.attention import TransformerBlock
from veles_lite.units.layers.embedding import Embedding, PairEmbedding
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.normalization import L2Norm
from veles_lite.units.layers.pooling import GlobalAvgPooling, GlobalMaxPooling
from veles_lite.units.layers.positions import LearnedPositions
from veles_lite.units.layers.randomness import Dropout
from veles_lite.units.layers.tokens import FirstStep
from veles_lite.units.networks.network import LayerLike

_BERT_PARTS = (
    "attention.self.query attention.self.key attention.self.value attention.output.dense attention.output.LayerNorm "
    "intermediate.dense output.dense output.LayerNorm"
)
_DISTILBERT_PARTS = (
    "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
    "ffn.lin1 ffn.lin2 output_layer_norm"
)
_POOLS: dict[str, Callable[..., Layer]] = {"cls": FirstStep, "mean": GlobalAvgPooling, "max": GlobalMaxPooling}


@dataclass(frozen=True)
class _Encoder:
    family: str
    blocks: int
    block_settings: dict[str, Any]
    block_keys: tuple[str, str]
    """Where the blocks are among the weights, and the names of their parts."""
    head_keys: tuple[str, str]
    head_activation: type[Layer]
    head_dropout: float
    first_position: int = 0


def load_bert(folder: Folder) -> Pretrained:
    config = folder.config
    family = "bert" if config.take("model_type", "") == "bert" else "roberta"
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
    first = 0 if family == "bert" else config.take("pad_token_id", 1) + 1
    folder.prefix, blocks = f"{family}.", config.take("num_hidden_layers", 12)
    keys, head_dropout = ("encoder.layer", _BERT_PARTS), config.take("classifier_dropout", float(dropout))
    return _load(folder, _Encoder(family, blocks, block, keys, head, Tanh, head_dropout, first))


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
    return _load(folder, _Encoder("bert", blocks, block, keys, head, Relu, head_dropout))


def _load(folder: Folder, encoder: _Encoder) -> Pretrained:
    config = folder.config
    head = Head.of(
        config, ["Model", "ForMaskedLM", "ForPreTraining"], "ForSequenceClassification", "ForTokenClassification"
    )
    require_an_encoder(config)
    config.require(sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    config.ignore("vocab_size *_token_id tie_word_embeddings")
    positions = config.take("max_position_embeddings", 512) - encoder.first_position
    config.finish()
    tokenizer, max_length = read_tokenizer(folder, encoder.family, positions)
    ending, max_length = _pooling(folder, positions, max_length)
    embedding, pair_offset = _embedding(folder, encoder)
    layers: list[LayerLike] = [*embedding]
    for number in range(encoder.blocks):
        state = folder.block_state(f"{encoder.block_keys[0]}.{number}", encoder.block_keys[1].split())
        layers.append(filled(TransformerBlock(**encoder.block_settings, norm="post"), **state))
    if head.kind == "ForSequenceClassification":
        hidden = folder.dense(encoder.head_keys[0], "pooler"), encoder.head_activation()
        ending = [FirstStep(name="features"), *hidden, Dropout(encoder.head_dropout)]
        ending.append(folder.dense(encoder.head_keys[1], "head"))
    elif head.kind:
        ending = [Dropout(encoder.head_dropout, name="features"), folder.dense("classifier", "head")]
    folder.drop("*.position_ids *.token_type_ids pooler.* cls.* lm_head.* vocab_*")
    loss, classes = head.loss_and_classes(folder, ending[-1])
    preprocessing = Preprocessing(text=TextFormat(tokenizer, max_length, pair_offset))
    return Pretrained(
        [*layers, *ending], loss, Signature((max_length,), True, classes=classes, preprocessing=preprocessing)
    )


def _embedding(folder: Folder, encoder: _Encoder) -> tuple[list[Layer], int]:
    """Also what is added to the tokens of a pair's second text."""
    words = folder.take("embeddings.word_embeddings.weight", 2)
    places = folder.take("embeddings.position_embeddings.weight", 2)[encoder.first_position :]
    key = "embeddings.token_type_embeddings.weight"
    types = folder.take(key, 2) if key in folder.tensors else places[:1] * 0
    if types.shape[1] != places.shape[1]:
        raise BadFormatError(f"its {key} has {types.shape[1]} features, but its positions have {places.shape[1]}.")
    if pairs := len(types) > 1:
        embedding: Layer = filled(PairEmbedding(*words.shape, name="embedding"), weights=words, segments=types[:2])
    else:
        embedding, places = filled(Embedding(*words.shape, name="embedding"), weights=words), places + types
    return [
        embedding,
        filled(LearnedPositions(len(places), name="positions"), weights=places),
        folder.norm("embeddings.LayerNorm", encoder.block_settings["epsilon"], "embedding_norm"),
        Dropout(encoder.block_settings["dropout"]),
    ], len(words) * pairs


def _pooling(folder: Folder, positions: int, max_length: int) -> tuple[list[Layer], int]:
    """The layers that make an embedding of the tokens' states, and the most tokens. By default it is their mean."""
    if not folder.contents.has(file := "modules.json"):
        return [GlobalAvgPooling(name="features")], max_length
    modules = [Config(file, module) for module in folder.json(file)]
    kinds = [module.take("type", "").rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"], ["Transformer"]):
        raise BadFormatError(
            f"its modules.json has {', '.join(kinds)}. It can have Transformer, Pooling and Normalize."
        )
    modules[0].require(path="")
    folder.settings("config_sentence_transformers.json").require(default_prompt_name=None, truncate_dim=None)
    text = folder.settings("sentence_bert_config.json")
    text.require(do_lower_case=False)
    max_length = min(positions, text.take("max_seq_length", max_length))
    text.finish()
    if len(kinds) == 1:
        return [GlobalAvgPooling(name="features")], max_length
    pool = _pool(folder.settings(f"{modules[1].take('path', '')}/config.json"))
    return [pool(name="pool"), L2Norm(name="features")] if "Normalize" in kinds else [pool(name="features")], max_length


def _pool(config: Config) -> Callable[..., Layer]:
    flags = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens", "max": "pooling_mode_max_tokens"}
    chosen = [_POOLS[mode] for mode, key in flags.items() if config.take(key, False)]
    chosen += [config.choose("pooling_mode", _POOLS, "")] if config.optional("pooling_mode") else []
    config.require(pooling_mode_mean_sqrt_len_tokens=False, pooling_mode_weightedmean_tokens=False)
    config.require(pooling_mode_lasttoken=False)
    config.ignore("*embedding_dimension include_prompt")
    config.finish()
    if len(chosen) != 1:
        raise BadFormatError(f"its {config.name} must choose exactly one pooling_mode, of {', '.join(_POOLS)}.")
    return chosen[0]
