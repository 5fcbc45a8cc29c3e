"""How long does each SSM head remember? Plots its half-life, from the step size Δ that it uses at each token.

python examples/ssm_memory.py OUT.png [MODEL]    # without MODEL, a small NemotronH with random weights
"""

import math
import sys

import torch
from matplotlib.figure import Figure
from transformers import AutoConfig, AutoModelForCausalLM

import fastdecode

torch.manual_seed(0)
if len(sys.argv) > 2:
    model = AutoModelForCausalLM.from_pretrained(sys.argv[2])
else:
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "ssm_state_size": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "mamba_num_heads": 8, "mamba_head_dim": 16}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("nemotron_h", hybrid_override_pattern="M-M*M-", **sizes, **heads)
    )
fastdecode.patch(model, strict=True)

prompt = torch.randint(model.config.vocab_size, (1, 32), device=model.device)
output = model.generate(
    prompt, max_new_tokens=64, min_new_tokens=64, do_sample=True, return_dict_in_generate=True, output_ssm_states=True
)
mixers = [module for module in model.modules() if hasattr(module, "A_log")]

figure = Figure(figsize=(10, 4), layout="constrained")
left, right = figure.subplots(1, 2)
for (layer, dt), mixer in zip(output.dt.items(), mixers, strict=True):
    # At each token a head's state shrinks by exp(-exp(A_log)·Δ). Mamba-1 has several rates a channel: take the slowest.
    rates = mixer.A_log.detach().float().exp().reshape(dt.shape[2], -1).amin(1)
    half_lives = (math.log(2) / (rates * dt[0].mean(0))).cpu()
    left.semilogy(half_lives, "o", label=f"layer {layer}")
    right.plot(output.ssm_states[layer][0].flatten(1).norm(dim=1).cpu())
    print(f"layer {layer}: half-lives from {half_lives.min():.1f} to {half_lives.max():.1f} tokens")
left.set(xlabel="head", ylabel="half-life, in tokens")
right.set(xlabel="token", ylabel="norm of the state")
left.legend()
figure.savefig(sys.argv[1])
