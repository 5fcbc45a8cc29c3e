"""Trains the small NemotronH in `hybrid/`, in a few CPU minutes: `python tests/trained/train.py`.

A token is an ASCII character. The text is the language reference that comes with Python, for its `help`.
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM

FOLDER = Path(__file__).with_name("hybrid")
STEPS, ROWS, TOKENS = 900, 12, 128
CONFIG = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M*-M-",
    "vocab_size": 128,
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
    "pad_token_id": 0,
    "eos_token_id": None,
}


def encode(text):
    return torch.tensor(list(text.encode("ascii", "ignore")))


def main():
    torch.manual_seed(0)
    text = encode(" ".join(" ".join(dict.fromkeys(topics.values())).split()))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG))
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        ids = text[torch.randint(len(text) - TOKENS, (ROWS, 1)) + torch.arange(TOKENS)]
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % 100 == 99:
            print(f"step {step + 1}: loss {loss.item():.2f}", flush=True)
    model.bfloat16().save_pretrained(FOLDER)


if __name__ == "__main__":
    main()
