"""Tiny random models of many transformers architectures, and a check of their bits."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import slantile as st  # noqa: E402

VOCABULARY = 67
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 12}
_WINDOW = _GROUPED | {"sliding_window": 5}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_TOP = {"num_experts_per_tok": 3}
_EXPERTS = _GROUPED | _TOP | {"num_local_experts": 5}
_QWEN_EXPERTS = _GROUPED | _TOP | {"num_experts": 5, "moe_intermediate_size": 20}
_GROUPED_EXPERTS = _TOP | {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 20,
}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 4}
_LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 10}
_MULTIPLIERS = {"residual_multiplier": 0.22, "logits_scaling": 6.0, "attention_multiplier": 0.2}

# Each maps a model type to the fields of its config.
DECODERS = {
    "bloom": {},
    "cohere": _GROUPED,
    "deepseek_v3": _GROUPED_EXPERTS | _LATENT,
    "falcon": {"ffn_hidden_size": 44},
    "gemma": _GROUPED,
    "gemma2": _MIXED | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 1.3},
    "gemma3_text": _MIXED,
    "glm4": _GROUPED,
    "glm4_moe": _GROUPED | _GROUPED_EXPERTS | {"head_dim": 16},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": {},
    "gpt_neox": {"rotary_pct": 0.5},
    "gpt_oss": _EXPERTS | _MIXED,
    "gptj": {"rotary_dim": 4},
    "granite": _GROUPED | _MULTIPLIERS,
    "granitemoe": _EXPERTS | _MULTIPLIERS,
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 4},
    "llama": _GROUPED | {"attention_bias": True},
    "mistral": _WINDOW,
    "mixtral": _EXPERTS,
    "olmo": {},
    "olmo2": _GROUPED,
    "olmoe": _TOP | {"num_experts": 5},
    "opt": {"ffn_dim": 44, "word_embed_proj_dim": 48},
    "phi": {},
    "phi3": {"num_key_value_heads": 2, "partial_rotary_factor": 0.5},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen2_moe": _QWEN_EXPERTS | {"shared_expert_intermediate_size": 20},
    "qwen3": _GROUPED,
    "qwen3_moe": _QWEN_EXPERTS | {"norm_topk_prob": True},
    "smollm3": _GROUPED | {"no_rope_layers": [1, 0]},
    "stablelm": {"num_key_value_heads": 2, "partial_rotary_factor": 0.5},
    "starcoder2": _WINDOW,
}
ENCODERS = {
    "bert": {},
    "distilbert": {"hidden_dim": 44},
    "electra": {"embedding_size": 16},
    "modernbert": {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "mpnet": {},
    "roberta": {},
    "xlm-roberta": {},
}
TRANSLATORS = {
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4}
    | {"encoder_ffn_dim": 44, "decoder_ffn_dim": 44},
    "t5": {"d_kv": 12, "d_ff": 44, "num_decoder_layers": 2},
}
ALL = DECODERS | ENCODERS | TRANSLATORS


def build(kind, dtype=torch.float32, attention=None, **fields):
    """Every parameter is random, so that a norm or a bias that is misread shows."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    config = transformers.AutoConfig.for_model(kind, **_SIZES | ALL[kind] | fields)
    maker = transformers.AutoModelForCausalLM if kind in DECODERS else transformers.AutoModel
    torch.manual_seed(0)
    model = maker.from_config(config, dtype=dtype, attn_implementation=attention)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(0.8 if is_scale else 0.0, 0.15)
    return model.eval()


def tokens(*shape, seed=0):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def padded(sequences, side, length=None):
    """The inputs for a batch, with the positions that padding on the left would shift."""
    length = length or max(map(len, sequences))
    ids = torch.zeros(len(sequences), length, dtype=torch.long)
    mask = torch.zeros_like(ids)
    for row, sequence in enumerate(sequences):
        place = slice(length - len(sequence), None) if side == "left" else slice(len(sequence))
        ids[row, place], mask[row, place] = sequence, 1
    inputs = {"input_ids": ids, "attention_mask": mask}
    return inputs | ({"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if side == "left" else {})


def outputs(model, **inputs):
    """The logits, or the hidden states of a model without a head."""
    if model.config.is_encoder_decoder:
        inputs |= {f"decoder_{name}": inputs[name] for name in inputs if name != "position_ids"}
        inputs.pop("position_ids", None)
    return model(**inputs)[0]


def set_threads(count):
    torch.set_num_threads(count)
    st.set_num_threads(count)


@torch.no_grad()
def assert_same_bits(model, sequences, sides=("left", "right"), threads=(1, 2, 3, 4, 5), new=4):
    """A sequence has the same bits alone, in a padded batch, on any threads, and generated."""
    before = torch.get_num_threads()
    alone = [outputs(model, input_ids=sequence[None])[0] for sequence in sequences]
    try:
        for turn, count in enumerate(threads):
            set_threads(count)
            inputs = padded(sequences, sides[turn % len(sides)])
            batch = outputs(model, **inputs)
            for row, mask, expected in zip(batch, inputs["attention_mask"], alone, strict=True):
                assert torch.equal(row[mask == 1], expected), f"padded, on {count} threads"
    finally:
        set_threads(before)
    if not model.can_generate():
        return

    inputs = padded(sequences, "left")
    del inputs["position_ids"]
    options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    generated = torch.stack(result.logits, 1)
    for sequence, row, logits in zip(sequences, result.sequences, generated, strict=True):
        whole = torch.cat((sequence, row[-new:-1]))
        assert torch.equal(outputs(model, input_ids=whole[None])[0, -new:].float(), logits), (
            "generated"
        )
