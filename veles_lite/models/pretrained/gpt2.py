"""GPT-2."""

from __future__ import annotations

import numpy as np

from veles_lite.array import Values
from veles_lite.data.preprocessing import Preprocessing, TextFormat, Writing
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError
from veles_lite.models.pretrained.config import FROM_TORCH, Config
from veles_lite.models.pretrained.folder import Folder, Pretrained, filled
from veles_lite.models.pretrained.heads import ACTIVATIONS, Head, require_an_encoder
from veles_lite.models.pretrained.tokenizing import read_tokenizer
from veles_lite.units.layers.attention import TransformerBlock
from veles_lite.units.layers.embedding import Embedding
from veles_lite.units.layers.positions import LearnedPositions
from veles_lite.units.layers.randomness import Dropout
from veles_lite.units.layers.tokens import Unembedding
from veles_lite.units.losses.cross_entropy import SoftmaxCrossEntropy
from veles_lite.units.networks.network import LayerLike

_END = 50256
_NEUTRAL = {
    "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "diversity_penalty": 0, "min_length": 0,
    "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1, "remove_invalid_values": False,
}  # fmt: skip
"""Settings of generation, at the values that change nothing."""
_PARTS = {
    "output": "attn.c_proj",
    "attention_norm": "ln_1",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "dense_norm": "ln_2",
}


def load_gpt2(folder: Folder) -> Pretrained:
    config, folder.prefix = folder.config, "transformer."
    Head.of(config, ["GPT2Model", "Model"], "LMHeadModel")
    require_an_encoder(config)
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    # The summary is another class's head, and the order of a product changes only its rounding.
    config.ignore("n_embd n_ctx vocab_size pad_token_id summary_* reorder_and_upcast_attn")
    heads, hidden = config.take("n_head", 12), config.optional("n_inner")
    activation, epsilon = (
        config.choose("activation_function", ACTIVATIONS, "gelu_new"),
        config.take("layer_norm_epsilon", 1e-5),
    )
    first_dropout, dropout, attention_dropout = (
        config.take(f"{name}_pdrop", 0.1) for name in ("embd", "resid", "attn")
    )
    blocks, positions, tied = (
        config.take("n_layer", 12),
        config.take("n_positions", 1024),
        config.take("tie_word_embeddings", True),
    )
    has_its_own = folder.contents.has(file := "generation_config.json")
    generation = folder.settings(file) if has_its_own else config
    start, end = (config.optional(key) for key in ("bos_token_id", "eos_token_id"))
    start, end = generation.take("bos_token_id", _END if start is None else start), _ends(generation, end)
    writing = _writing(generation, more_ends=end[1:])
    if has_its_own:
        _writing(config, more_ends=[])  # what is left there has no effect
    for settings in (config, generation):
        settings.finish()
    tokenizer = read_tokenizer(folder, positions)
    if tokenizer.gives_types:
        raise BadFormatError(f"its tokenizer gives token_type_ids, which GPT-2 would add as words. {FROM_TORCH}")

    words, places = folder.take("wte.weight", 2), folder.take("wpe.weight", 2)
    embedding = filled(Embedding(*words.shape, name="embedding"), weights=words)
    layers: list[LayerLike] = [embedding, filled(LearnedPositions(len(places), name="positions"), weights=places)]
    layers.append(Dropout(first_dropout))
    for number in range(blocks):
        block = TransformerBlock(
            heads, hidden, causal=True, activation=activation, dropout=dropout, attention_dropout=attention_dropout,
            epsilon=epsilon,
        )  # fmt: skip
        layers.append(filled(block, **_block_state(folder, f"h.{number}")))
    head = Unembedding(len(words), name="head")
    if tied:
        head.weights = embedding.weights
    else:
        filled(head, weights=folder.take("lm_head.weight", 2))
    layers += [folder.norm("ln_f", epsilon, "features"), head]
    folder.drop("lm_head.weight *.attn.bias *.attn.masked_bias")
    form = TextFormat(tokenizer.described, tokenizer.max_length, start=start, end=end[0], writing=writing)
    signature = Signature((form.max_length,), True, preprocessing=Preprocessing(text=form))
    return Pretrained(layers, SoftmaxCrossEntropy(), signature)


def _ends(generation: Config, usual: int | list[int] | None) -> list[int]:
    given = next(own for own in (generation.optional("eos_token_id"), usual, _END) if own is not None)
    return [*map(int, given)] if isinstance(given, list) else [int(given)]


def _writing(config: Config, more_ends: list[int]) -> Writing:
    config.require(**_NEUTRAL)
    # The last are for a search with beams.
    config.ignore("pad_token_id output_scores output_logits return_dict_in_generate early_stopping length_penalty")
    draws, temperature = config.take("do_sample", False), config.take("temperature", 1.0)
    return Writing(
        temperature=temperature if draws else 0.0,
        top_k=config.take("top_k", 50 if draws else 0) or None,
        top_p=config.take("top_p", 1.0),
        repetition_penalty=config.take("repetition_penalty", 1.0),
        tokens=config.take("max_new_tokens", 0) or None,
        tokens_with_the_prompt=config.take("max_length", 0) or None,
        more_ends=more_ends,
    )


def _block_state(folder: Folder, at: str) -> dict[str, Values]:
    """Its weights are (inputs, outputs) already, with those of queries, keys and values side by side."""
    state: dict[str, Values] = {}
    for ours, theirs, axes in (("weights", "weight", 2), ("bias", "bias", 1)):
        thirds = np.array_split(folder.take(f"{at}.attn.c_attn.{theirs}", axes), 3, axis=-1)
        state |= {f"{name}_{ours}": third for name, third in zip(("query", "key", "value"), thirds, strict=True)}
        for name, key in _PARTS.items():
            state[f"{name}_{ours}"] = folder.take(f"{at}.{key}.{theirs}", 1 if name.endswith("norm") else axes)
    del state["key_bias"]  # the softmax cancels it
    return state
