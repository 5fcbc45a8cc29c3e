"""Which Mamba2 layer remembers the prompt? Erase each one's state in a copy of the cache, and see what changes.

python examples/ssm_probe.py [MODEL]    # without MODEL, a small NemotronH with random weights
"""

import copy
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fastdecode

torch.manual_seed(0)
if len(sys.argv) > 1:
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
else:
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "mamba_num_heads": 8, "mamba_head_dim": 16}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("nemotron_h", hybrid_override_pattern="M-M*M-", **sizes, **heads)
    )
fastdecode.patch(model, strict=True)

text = torch.randint(model.config.vocab_size, (1, 200))
cache = fastdecode.Cache()
model(text[:, :-1], past_key_values=cache, logits_to_keep=1)


def next_token_distribution(cache: fastdecode.Cache) -> torch.Tensor:
    return model(text[:, -1:], past_key_values=cache).logits[0, -1].log_softmax(-1)


intact = next_token_distribution(copy.deepcopy(cache))
for index, layer in enumerate(cache.layers):
    if layer.ssm is not None:
        fork = copy.deepcopy(cache)
        fork.layers[index].ssm.zero_()
        divergence = (intact.exp() * (intact - next_token_distribution(fork))).sum()
        print(f"layer {index}: state norm {layer.ssm.norm():8.2f}, KL divergence once erased {divergence:.2e}")
