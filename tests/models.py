"""Tiny models whose logits depend on everything, and the oracle that they are held to."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fastdecode

VOCABULARY = 101
WINDOW = 6
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 36, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "intermediate_size": 50,
    "max_position_embeddings": 256,
}
_FALCON = {"model_type": "falcon", "num_hidden_layers": 2, "num_attention_heads": 6, "tie_word_embeddings": False}
_NEMOTRON = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*-M",
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "intermediate_size": 50,
    "ssm_state_size": 12,
    "mamba_num_heads": 6,
    "mamba_head_dim": 7,
    "n_groups": 2,
    "chunk_size": 8,
}


def _rope(kind, **parameters):
    return _LLAMA | {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


_SHORT = {"original_max_position_embeddings": 16}
CONFIGS = {
    "nemotron_h": _NEMOTRON,
    "llama": _LLAMA,
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": WINDOW},
    "falcon_7b": _FALCON | {"multi_query": True},
    "falcon_40b": _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon_alibi": _FALCON | {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "falcon_one_norm": _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 3, "num_ln_in_parallel_attn": 1},
    "nemotron_h_biased": _NEMOTRON
    | {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "conv_kernel": 3}
    | {"time_step_min": 0.3, "time_step_limit": (0.3, 0.9)},
    "nemotron_h_no_attention": _NEMOTRON | {"hybrid_override_pattern": "MM-"},
    "llama_biased_tied": _LLAMA
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"},
    "llama_linear": _rope("linear", factor=3.0),
    "llama_llama3": _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT),
    "llama_yarn": _rope("yarn", factor=16.0, **_SHORT),
    "llama_longrope": _rope(
        "longrope", factor=16.0, short_factor=[1.0, 1.1, 1.2, 1.3, 1.4], long_factor=[1.5, 2.0, 3.0, 5.0, 7.0], **_SHORT
    ),
    "mistral_no_window": _LLAMA | {"model_type": "mistral", "sliding_window": None},
}
FAMILIES = ["nemotron_h", "llama", "mistral", "falcon_7b", "falcon_40b", "falcon_alibi"]
STATE_KINDS = ["nemotron_h", "llama", "mistral"]  # recurrent, full and ring
DYNAMIC_ROPE = _rope("dynamic", factor=4.0) | {"max_position_embeddings": 12}


def build(name, seed=0, **overrides):
    """Default initialisation repeats one token and hides most bugs, so every parameter is drawn again."""
    config = AutoConfig.for_model(**copy.deepcopy(_COMMON | CONFIGS[name] | overrides))
    model = AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(seed)
    for key, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() > 1:
            parameter.data = noise * parameter[0].numel() ** -0.5
        elif key.endswith(("weight", ".D")):
            parameter.data = 1 + 0.3 * noise
        else:
            parameter.data = 0.5 * noise - float(key.endswith(("A_log", "dt_bias")))
    return model


def pair(name, overrides=None, **options):
    """A patched model, strict unless told otherwise, and its stock twin."""
    stock = build(name, **(overrides or {}))
    return fastdecode.patch(copy.deepcopy(stock), **({"strict": True} | options)), stock


def prompts(*lengths, seed=0):
    """A left-padded batch with rows of these lengths, as keyword arguments."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def next_turn(sequences, mask, *lengths, seed=1):
    """The text so far, whose first columns had `mask`, followed by a left-padded turn."""
    turn = prompts(*lengths, seed=seed)
    generated = mask.new_ones(len(mask), sequences.shape[1] - mask.shape[1])
    return {
        "input_ids": torch.cat([sequences, turn["input_ids"]], dim=1),
        "attention_mask": torch.cat([mask, generated, turn["attention_mask"]], dim=1),
    }


def oracle(stock, row, steps):
    """The logits after each of the last `steps` prefixes of one unpadded row, without any cache."""
    with torch.no_grad():
        if stock.config.model_type == "llama" and stock.config.rope_parameters["rope_type"] == "longrope":
            ends = range(len(row) - steps + 1, len(row) + 1)  # its frequencies depend on the length
            return torch.stack([stock(row[None, :end], use_cache=False).logits[0, -1] for end in ends])
        return stock(row[None], use_cache=False).logits[0, -steps:].float()


def generate(model, batch, steps=8, **kwargs):
    batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
    return model.generate(**batch, max_new_tokens=steps, return_dict_in_generate=True, **kwargs)


def cache_of(output):
    return output["cache"] if "cache" in output else output["past_key_values"]


def expected_logits(stock, sequences, mask):
    """(batch, steps, vocabulary): what the oracle gives before each generated token of `sequences`."""
    sequences, columns = sequences.cpu(), mask.shape[1]
    steps = sequences.shape[1] - columns
    rows = (torch.cat([row[:columns][real.bool()], row[columns:-1]]) for row, real in zip(sequences, mask, strict=True))
    return torch.stack([oracle(stock, row, steps) for row in rows])


def relative_error(actual, expected):
    """The worst step's largest error, over that step's largest logit."""
    return float(((actual.cpu().float() - expected).abs().amax(-1) / expected.abs().amax(-1)).max())


def assert_matches_oracle(output, stock, mask):
    """Logits within 5e-4 if the output has them; otherwise, each token must be the oracle's best."""
    expected = expected_logits(stock, output.sequences, mask)
    if output.logits is not None:
        assert relative_error(torch.stack(output.logits, dim=1), expected) < 5e-4
    else:
        assert output.sequences[:, mask.shape[1] :].tolist() == expected.argmax(-1).tolist()
