"""One model on all of torchrun's processes.

torchrun --nproc-per-node 3 examples/tensor_parallel.py
"""

import os

from transformers import AutoTokenizer
from transformers.distributed import DistributedConfig

import fastdecode

name = "HuggingFaceTB/SmolLM2-135M-Instruct"  # it has 9 attention heads, so it splits in three
ranks = int(os.environ.get("WORLD_SIZE", "1"))
model = fastdecode.load(name, distributed_config=DistributedConfig(tp_size=ranks))
tokenizer = AutoTokenizer.from_pretrained(name)

messages = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
text = tokenizer.decode(model.generate(**inputs.to(model.device), max_new_tokens=30)[0])
if os.environ.get("RANK", "0") == "0":
    print(text)
