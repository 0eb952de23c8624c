"""Tiny models with random weights, which transformers builds and saves."""

import json
import string

import tokenizers
import torch
import transformers

TEXTS = ["the cat sat on the mat, twice.", "No", "Über 20 dogs ran off to the far end of a long and winding road!"]
ENCODER = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20}
SETTINGS = {
    "Bert": ENCODER | {"vocab_size": 100, "max_position_embeddings": 70},
    "Roberta": ENCODER | {"vocab_size": 300, "max_position_embeddings": 72, "type_vocab_size": 1},
    "DistilBert": {"vocab_size": 100, "dim": 12, "n_layers": 2, "n_heads": 3, "hidden_dim": 20},
    "GPT2": {
        "vocab_size": 261,
        "n_embd": 12,
        "n_layer": 2,
        "n_head": 3,
        "n_positions": 70,
        "eos_token_id": 0,
        "bos_token_id": 0,
    },
    "ViT": ENCODER | {"image_size": 24, "patch_size": 8},
    "Dinov2": {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 56, "patch_size": 8},
    "ResNet": {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 2]},
}
PROCESSORS = {
    "ViT": lambda: transformers.ViTImageProcessorPil(size={"height": 24, "width": 24}),
    "Dinov2": lambda: transformers.BitImageProcessorPil(
        size={"shortest_edge": 29}, crop_size={"height": 24, "width": 24}
    ),
    "ResNet": lambda: transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}),
}


def saved(folder, family, head="Model", **settings):
    """The model, and its tokenizer or image processor."""
    torch.manual_seed(0)
    model = getattr(transformers, family + head)(
        getattr(transformers, f"{family}Config")(**SETTINGS[family] | settings)
    )
    with torch.no_grad():
        for tensor in model.parameters():
            tensor += 0.3 * torch.randn_like(tensor)
    model.eval().requires_grad_(False).save_pretrained(folder)
    if family in PROCESSORS:
        (processor := PROCESSORS[family]()).save_pretrained(folder)
        return model, processor
    if family.endswith("Bert"):
        pieces = [
            *string.ascii_lowercase,
            *string.digits,
            *(f"##{sign}" for sign in string.ascii_lowercase),
            "the",
            *",.!",
        ]
        (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]))
    else:
        first = ["<|endoftext|>", "a b"] if family == "GPT2" else ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        pieces = [*first, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th", "at", "the"]
        (folder / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(pieces)}))
        (folder / "merges.txt").write_text("#version: 0.2\nt h\na t\nth e\n")
    return model, getattr(transformers, f"{family}Tokenizer").from_pretrained(folder)


def edit(file, **settings):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))
