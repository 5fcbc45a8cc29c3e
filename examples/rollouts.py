"""Policy-gradient training of a small hybrid. Rollouts are fast, and always use the weights being trained."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fastdecode

torch.manual_seed(0)
sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "ssm_state_size": 16}
heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2}
config = AutoConfig.for_model(
    "nemotron_h", hybrid_override_pattern="M*-", chunk_size=16, eos_token_id=None, **sizes, **heads
)
model = fastdecode.patch(AutoModelForCausalLM.from_config(config), strict=True).train()
optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
prompt = torch.tensor([[1, 5, 9]])

for step in range(20):
    texts = model.generate(prompt, do_sample=True, top_k=0, num_return_sequences=32, max_new_tokens=12)
    answers = texts[:, prompt.shape[1] :]
    rewards = (answers % 4 == 0).float().mean(1)  # the task: say multiples of four

    logits = model(texts[:, :-1], use_cache=False).logits[:, -answers.shape[1] :]  # stock forward and backward
    log_probabilities = logits.log_softmax(-1).gather(2, answers[:, :, None]).sum((1, 2))
    optimiser.zero_grad()
    (-(rewards - rewards.mean()) * log_probabilities).mean().backward()
    optimiser.step()
    print(f"step {step:2}: reward {rewards.mean():.2f}")
