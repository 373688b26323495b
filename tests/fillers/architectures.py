"""Small models with the architectures of well-known ones, from transformers, with random weights."""

import torch
import transformers as hf
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from tests.fillers.modules import Case, ids, ones

TEXT = {"vocab_size": 1000, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = {**TEXT, "intermediate_size": 48}
DECODER = {**ENCODER, "num_key_value_heads": 2, "max_position_embeddings": 256, "pad_token_id": 0}
VISION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TRANSLATOR = {
    "vocab_size": 1000,
    "d_model": 32,
    "pad_token_id": 1,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
T5 = {"vocab_size": 1000, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
WAVE = {**ENCODER, "conv_dim": [16] * 7, "num_conv_pos_embedding_groups": 4, "num_conv_pos_embeddings": 16}
TOKENS = {0: "batch_size", 1: "sequence_length"}
SOURCE = {0: "batch_size", 1: "encoder_sequence_length"}
IMAGE = {0: "batch_size", 1: "num_channels", 2: "height", 3: "width"}


class Named(torch.nn.Module):
    """Takes a model's keyword arguments in order, with its cache as plain tensors."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *values):
        given = dict(zip(self.names, values, strict=True))
        past = {name: given.pop(name) for name in self.names if name.startswith("past")}
        if not past:
            return self.model(**given)[0]
        own, cross = DynamicCache(), DynamicCache()
        for name, key in past.items():
            if name.endswith("key"):
                cache = cross if ".encoder." in name else own
                cache.update(key, past[name.removesuffix("key") + "value"], int(name.split(".")[1]))
        cache = EncoderDecoderCache(own, cross) if cross.layers else own
        return self.model(**given, past_key_values=cache, use_cache=True)[0], own.layers[0].keys


def build(name, config, head="Model"):
    return getattr(hf, name + head)(getattr(hf, name + "Config")(**config))


def case(model, **inputs):
    return Case(Named(model, list(inputs)), inputs)


def text(name, config, *extra, head="Model"):
    more = {each: (torch.zeros(2, 9, 4) if each == "bbox" else torch.zeros(2, 9)).long() for each in extra}
    inputs = {"input_ids": ids(1000, 2, 9), "attention_mask": ones(2, 9), **more}
    return lambda: case(build(name, config, head), **{key: (value, TOKENS) for key, value in inputs.items()})


def cache(layers, heads, length, axis, part=""):
    return {
        f"past_key_values.{layer}.{part}{kind}": (torch.randn(2, heads, length, 8), {0: "batch_size", 2: axis})
        for layer in range(layers)
        for kind in ("key", "value")
    }


def decoder(name, config, heads, *, positions=True, total="past_sequence_length + 1", head="ForCausalLM"):
    return lambda: case(
        build(name, config, head),
        input_ids=(ids(1000, 2, 3), TOKENS),
        attention_mask=(ones(2, 8), {0: "batch_size", 1: total}),
        **({"position_ids": (torch.arange(5, 8).repeat(2, 1), TOKENS)} if positions else {}),
        **cache(2, heads, 5, "past_sequence_length"),
    )


def translator(name, config):
    return lambda: case(
        build(name, {**config, "use_cache": False}, "ForConditionalGeneration"),
        input_ids=(ids(1000, 2, 9), SOURCE),
        attention_mask=(ones(2, 9), SOURCE),
        decoder_input_ids=(ids(1000, 2, 5), {0: "batch_size", 1: "decoder_sequence_length"}),
    )


def translator_step(name, config):
    return lambda: case(
        build(name, config).decoder,
        input_ids=(ids(1000, 2, 1), {0: "batch_size"}),
        encoder_hidden_states=(torch.randn(2, 9, 32), SOURCE),
        encoder_attention_mask=(ones(2, 9), SOURCE),
        **cache(1, 4, 5, "past_decoder_sequence_length", "decoder."),
        **cache(1, 4, 9, "encoder_sequence_length", "encoder."),
    )


def vit(*size):
    return lambda: case(build("ViT", {**VISION, "image_size": size}), pixel_values=(torch.randn(2, 3, *size), IMAGE))


def hubert():
    inputs = {"input_values": (torch.randn(2, 4000), TOKENS), "attention_mask": (ones(2, 4000), TOKENS)}
    return case(build("Hubert", WAVE, "ForCTC"), **inputs)


def clip():
    config = {
        "text_config": {**ENCODER, "max_position_embeddings": 20},
        "vision_config": {**VISION, "image_size": 96, "patch_size": 16},
    }
    tokens = {0: "text_batch_size", 1: "sequence_length"}
    return case(
        build("CLIP", config),
        input_ids=(ids(1000, 2, 9), tokens),
        pixel_values=(torch.randn(3, 3, 96, 96), {**IMAGE, 0: "image_batch_size"}),
        attention_mask=(ones(2, 9), tokens),
    )


SHORT = {**ENCODER, "max_position_embeddings": 24}
GPT2 = {"vocab_size": 1000, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 40}
CASES = {
    "bert": text("Bert", SHORT, "token_type_ids"),
    "roberta": text("Roberta", SHORT),
    "deberta": text("DebertaV2", {**SHORT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "layoutlm": text("LayoutLM", SHORT, "bbox", "token_type_ids"),
    "gpt2": text("GPT2", {**GPT2, "n_positions": 20, "use_cache": False}, head="LMHeadModel"),
    "gpt2_past": decoder("GPT2", GPT2, 4, head="LMHeadModel"),
    "llama_past": decoder("Llama", DECODER, 2),
    "gemma_past": decoder("Gemma2", {**DECODER, "head_dim": 8}, 2, total="mask_length"),
    "opt_past": decoder("OPT", {**TEXT, "ffn_dim": 48, "max_position_embeddings": 30}, 4, positions=False),
    "t5": translator("T5", T5),
    "bart_step": translator_step("Bart", {**TRANSLATOR, "max_position_embeddings": 12}),
    "hubert": hubert,
    "vit": vit(96, 96),
    "vit_oblong": vit(64, 48),
    "clip": clip,
}
WITHOUT_TEXT = {"hubert", "vit", "vit_oblong"}
