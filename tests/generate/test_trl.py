"""The real TRL: its rollouts are fast and use the latest weights, its training is stock's, and other wrappers show."""

import copy
import functools
from types import FunctionType, MethodType

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import fastdecode
from fastdecode.guard.trl import KEYWORDS
from fastdecode.hf.served import FORWARD_ARGUMENTS
from tests.models import VOCABULARY, assert_matches_oracle, build, generate, oracle, pair, prompts

trl = pytest.importorskip("trl")
datasets, peft = pytest.importorskip("datasets"), pytest.importorskip("peft")
add_fused_lm_head = pytest.importorskip("trl.trainer.utils").add_fused_lm_head

pytestmark = pytest.mark.filterwarnings("error:fastdecode")
STEPS = 2


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}.": index for index in range(VOCABULARY)}, unk_token="w3."))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0.", "bos_token": "w1.", "eos_token": "w2."}
    return PreTrainedTokenizerFast(tokenizer_object=words, padding_side="left", **special)


def length(completions, **_):
    return [float(len(text)) for text in completions]


class Trainer(trl.GRPOTrainer):
    """Keeps each step's rollouts, loss and gradients. With `replay` it trains on those rollouts and makes none."""

    def __init__(self, model, folder, lora=False, replay=None, **settings):
        arguments = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6}
        arguments |= {"max_steps": STEPS, "learning_rate": 0.05, "use_cpu": True, "bf16": False}
        arguments |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        torch.manual_seed(0)
        super().__init__(
            model,
            length,
            args=trl.GRPOConfig(str(folder), **(arguments | settings)),
            train_dataset=datasets.Dataset.from_dict({"prompt": ["w5. w9. w70.", "w8. w41. w6. w33. w12. w90. w4."]}),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "up_proj"]) if lora else None,
        )
        self.replay, self.rollouts, self.weights, self.losses, self.gradients = replay, [], [], [], []

    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        self.weights.append(copy.deepcopy(self.model.state_dict()))
        if self.replay:
            result = self.replay[len(self.rollouts)][1]
        else:
            result = super()._generate_single_turn(prompt_ids, *args, **kwargs)
        self.rollouts.append((prompt_ids, result))
        torch.manual_seed(0)  # sampling has drawn from the generator that shuffles the batch
        return result

    def _generate_and_score_completions(self, *args, **kwargs):
        """GRPO's advantages sum to zero, and so would the loss, and the gradients of a group of equal texts."""
        batch = super()._generate_and_score_completions(*args, **kwargs)
        return batch | {"advantages": batch["advantages"] - 1}

    def training_step(self, *args, **kwargs):
        self.losses.append(super().training_step(*args, **kwargs))
        self.gradients.append([each.grad.clone() for each in self.model.parameters() if each.grad is not None])
        return self.losses[-1]


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """accelerate keeps its precision for the whole process."""
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def shortfall(stock, weights, rollout):
    """How far the rollout's worst token is below the oracle's best with these weights, over the largest logit."""
    stock.load_state_dict(weights)
    gaps = []
    for prompt, completion in zip(rollout[0], rollout[1][0], strict=True):
        logits = oracle(stock, torch.tensor([*prompt, *completion[:-1]]), len(completion))
        gaps += ((logits.amax(-1) - logits[range(len(completion)), completion]) / logits.abs().amax(-1)).tolist()
    return max(gaps)


# Each family meets each pair of LoRA and bf16. Any two settings meet in every combination.
@pytest.mark.parametrize(
    "family, lora, bf16, batching, patched",
    [
        ("llama", False, False, False, "before"),
        ("llama", False, True, True, "after"),
        ("llama", True, False, True, "before"),
        ("llama", True, True, False, "after"),
        ("nemotron_h", False, False, True, "after"),
        ("nemotron_h", False, True, False, "before"),
        ("nemotron_h", True, False, False, "after"),
        ("nemotron_h", True, True, True, "before"),
    ],
)
def test_rollouts_are_fast_and_follow_the_weights(family, lora, bf16, batching, patched, tmp_path):
    model = build(family)
    if patched == "before":
        fastdecode.patch(model, strict=True)
    trainer = Trainer(model, tmp_path, lora, bf16=bf16, top_k=1, use_transformers_continuous_batching=batching)
    if patched == "after":
        fastdecode.patch(trainer.model, strict=True)
    assert trainer.args.gradient_checkpointing
    trainer.train()
    report = fastdecode.explain(model)
    assert (report.fast_calls, report.fallbacks, report.stock_loop_calls) == (STEPS, {}, 0)

    stock = build(family)
    stock = peft.get_peft_model(stock, trainer.model.peft_config["default"]).eval() if lora else stock
    rounding = 0.03 if bf16 and batching else 5e-4  # there TRL casts the weights themselves to bf16
    for weights, rollout in zip(trainer.weights, trainer.rollouts, strict=True):
        assert shortfall(stock, weights, rollout) < rounding
    assert shortfall(stock, trainer.weights[0], trainer.rollouts[1]) > 0.1  # the old weights give other tokens


@pytest.mark.parametrize("family, lora, bf16", [("llama", True, True), ("nemotron_h", False, False)])
def test_loss_and_gradients_are_stocks(family, lora, bf16, tmp_path):
    model, stock = pair(family)
    ours = Trainer(model, tmp_path, lora, bf16=bf16)
    ours.train()
    theirs = Trainer(stock, tmp_path, lora, bf16=bf16, replay=ours.rollouts)
    theirs.train()
    assert fastdecode.explain(model).fast_calls == STEPS
    assert all(any(gradient.any() for gradient in step) for step in ours.gradients)
    torch.testing.assert_close((ours.losses, ours.gradients), (theirs.losses, theirs.gradients), rtol=0, atol=0)


@pytest.mark.parametrize("patched", ["before", "after"])
def test_beams_and_loops_go_through_the_wrapper_and_unpatch_leaves_it_working(patched):
    model, stock, batch = build("llama"), build("llama"), prompts(7, 4)
    if patched == "before":
        fastdecode.patch(model)
    add_fused_lm_head(model)
    add_fused_lm_head(model)  # as a second trainer does
    fastdecode.patch(model, strict=True)
    cache = fastdecode.Cache()
    with torch.no_grad():
        model(**batch, past_key_values=cache)
    assert cache.get_seq_length() == 7 and cache.texts is not None
    expected = generate(stock, batch, num_beams=3).sequences
    assert generate(model, batch, num_beams=3).sequences.equal(expected)
    assert generate(fastdecode.unpatch(model), batch, num_beams=3).sequences.equal(expected)


def negate(model, disguise=lambda function: function):
    inner = model.forward

    def _fused_forward(self, *args, **kwargs):
        output = inner(*args, **kwargs)
        output.logits = -output.logits
        return output

    model.forward = MethodType(disguise(_fused_forward), model)


def borrow(model):
    other = build("llama", seed=1)
    add_fused_lm_head(other)
    model.forward = MethodType(other.forward.__func__, model)  # what copy.deepcopy makes of it


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param([negate, add_fused_lm_head], id="under"),
        pytest.param([add_fused_lm_head, negate], id="over"),
        pytest.param([add_fused_lm_head, lambda model: negate(model, functools.wraps(model.forward))], id="wraps"),
        pytest.param([borrow], id="another model's"),
    ],
)
def test_other_wrappers_fall_back(changes):
    model, stock = pair("llama", strict=False)
    plain = generate(stock, prompts(7)).sequences
    for change in changes:
        change(model), change(stock)
    with pytest.warns(UserWarning, match="forward was replaced"):
        output = generate(model, prompts(7)).sequences
    assert output.equal(generate(stock, prompts(7)).sequences) and not output.equal(plain)


def test_mixed_precision_does_not_hide_a_wrapper(tmp_path):
    model, _ = pair("llama")
    trainer = Trainer(model, tmp_path, bf16=True)
    negate(model, functools.wraps(model.forward))
    with pytest.raises(RuntimeError, match="forward was replaced"):
        trainer.train()


def as_trl_might_write(model, body):
    """Wrap the forward in a function with this body, which comes from TRL's own file."""
    source = f"def wrap(inner, scale):\n def _fused_forward(self, *args, fused=False, **kwargs):\n  {body}\n"
    code = compile(source + " return _fused_forward", add_fused_lm_head.__code__.co_filename, "exec")
    wrap = FunctionType(code.co_consts[0], add_fused_lm_head.__globals__)
    model.forward = MethodType(functools.wraps(type(model).forward)(wrap(model.forward, 1)), model)


@pytest.mark.parametrize(
    "body",
    [
        "output = inner(*args, **kwargs); output.logits /= 2; return output",
        "inner(*args, **kwargs); return inner(*args, **kwargs)",
        "return inner(*args, **kwargs, temperature=2)",
        "return inner(**kwargs)",
        "kwargs.pop('attention_mask', None); return inner(*args, **kwargs)",
        "return inner(*args, **kwargs) if kwargs.get('use_cache') is not True else None",
        "return inner(*args, **kwargs) if scale == 1 else None",
        "return inner(*args, **kwargs) if not self.training else None",
        "torch.manual_seed(0); return inner(*args, **kwargs)",
    ],
)
def test_a_trl_whose_wrapper_does_more_falls_back(body):
    model, _ = pair("llama")
    as_trl_might_write(model, body)
    with pytest.raises(RuntimeError, match="forward was replaced"):
        generate(model, prompts(7))


def test_a_trl_whose_wrapper_is_only_written_differently_is_served():
    model, stock = pair("llama")
    as_trl_might_write(model, "return torch.zeros(scale) if fused else inner(*args, **kwargs)")
    assert_matches_oracle(generate(model, prompts(7)), stock, torch.ones(1, 7))
    assert set(KEYWORDS) >= FORWARD_ARGUMENTS
