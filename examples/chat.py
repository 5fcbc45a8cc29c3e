"""A chat in the terminal. The cache carries over, so each turn processes only its own tokens.

python examples/chat.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import fastdecode

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")
fastdecode.patch(model, strict=True)

cache = fastdecode.Cache()
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
messages: list[dict[str, str]] = []
seen: list[int] = []

print("> ", end="", flush=True)
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
    prompt = inputs["input_ids"][0].tolist()
    if prompt[: len(seen)] != seen:  # the template, or tokenising again, has changed the earlier turns
        cache.reset()
    cached = cache.get_seq_length()
    output = model.generate(**inputs, past_key_values=cache, streamer=streamer, max_new_tokens=256)[0].tolist()
    messages.append({"role": "assistant", "content": tokenizer.decode(output[len(prompt) :], skip_special_tokens=True)})
    seen = output[:-1]
    print(f"[{cached} tokens from the cache, {len(prompt) - cached} new]\n> ", end="", flush=True)
