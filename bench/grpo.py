"""One step of TRL's GRPOTrainer on this CPU, with stock's rollouts and with ours, in alternation.

pip install ".[research]"
python bench/grpo.py
"""

import argparse
import random
import statistics
import tempfile
import time
from typing import Any

import common
import torch
from common import CPU
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import fastdecode
from fastdecode.measure import present
from fastdecode.measure.shapes import SHAPES, random_model

SYSTEMS = ("stock", "fastdecode")


class Turns(TrainerCallback):
    """Patches the model for every second step, and times each step and its rollout.

    Each of our steps follows a fresh `patch`, so its time includes reading the model and capturing.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.began = model, 0.0
        self.steps: list[float] = []
        self.rollouts: list[float] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.began = time.perf_counter()
        if state.global_step % 2:
            fastdecode.patch(self.model, strict=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.steps.append(time.perf_counter() - self.began)
        if fastdecode.explain(self.model).fast_calls != 1 - len(self.steps) % 2:
            raise RuntimeError("a rollout ran on the wrong system")
        fastdecode.unpatch(self.model)


class Trainer(GRPOTrainer):
    turns: Turns

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = super()._generate_single_turn(*args, **kwargs)
        self.turns.rollouts.append(time.perf_counter() - began)
        return result


def train(options: argparse.Namespace, folder: str) -> Turns:
    model, chance = random_model(options.shape, getattr(torch, options.dtype), CPU), random.Random(0)
    size, steps = model.config.vocab_size, 2 * options.rounds
    prompts = [" ".join(f"<{chance.randrange(3, size - 1)}>" for _ in range(options.prompt)) for _ in range(steps)]
    settings = GRPOConfig(
        folder,
        per_device_train_batch_size=options.generations,
        num_generations=options.generations,
        max_completion_length=options.new,
        generation_kwargs={"min_new_tokens": options.new},
        max_steps=steps,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        lambda completions, **_: [float(len(text)) for text in completions],
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=common.number_tokenizer(size),
        peft_config=LoraConfig(r=16, target_modules="all-linear") if options.lora else None,
    )
    trainer.turns = Turns(model)
    trainer.add_callback(trainer.turns)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer.turns


def main() -> None:
    parser = common.parser(__doc__, rounds=3)
    parser.add_argument("--shape", default="smollm2-135m", choices=SHAPES)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--lora", action="store_true", help="train adapters of rank 16 on all linear layers")
    parser.add_argument("--generations", type=int, default=4, help="completions of each step's one prompt")
    parser.add_argument("--prompt", type=int, default=32, help="tokens")
    parser.add_argument("--new", type=int, default=64, help="tokens of each completion")
    options = parser.parse_args()
    if min(options.prompt, options.new, options.generations - 1) < 1:
        parser.error("--generations must be at least 2, and the other counts at least 1")
    with tempfile.TemporaryDirectory() as folder:
        turns = train(options, folder)
    rows = []
    for part, seconds in (("rollout", turns.rollouts), ("whole step", turns.steps)):
        times = {system: seconds[index::2] for index, system in enumerate(SYSTEMS)}
        medians = {f"{system} s": statistics.median(each) for system, each in times.items()}
        rows.append({"part": part} | medians | common.ratios(*times.values()))
    print(f"{options.shape}, {options.dtype}: {present.machine(CPU)}\n\n{present.table(rows)}")


if __name__ == "__main__":
    main()
