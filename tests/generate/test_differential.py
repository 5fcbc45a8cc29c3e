"""Random settings and random callbacks, on a patched and an unpatched model. Any difference needs a warning."""

import random
import warnings

import pytest
import torch
from transformers import DynamicCache, MaxLengthCriteria, StaticCache

import fastdecode
from tests.generate.test_callbacks import Streamer
from tests.models import VOCABULARY, pair, prompts

SETTINGS = {
    "eos_token_id": lambda dice: dice.sample(range(3, VOCABULARY), dice.choice([1, 12])),
    "min_new_tokens": lambda dice: dice.randint(1, 4),
    "repetition_penalty": lambda dice: dice.choice([0.7, 1.6]),
    "no_repeat_ngram_size": lambda dice: dice.randint(1, 3),
    "bad_words_ids": lambda dice: [[token] for token in dice.sample(range(3, VOCABULARY), 9)],
    "suppress_tokens": lambda dice: dice.sample(range(VOCABULARY), 30),
    "forced_eos_token_id": lambda dice: 9,
    "sequence_bias": lambda dice: [[[dice.randrange(1, VOCABULARY)], 2.0]],
    "renormalize_logits": lambda dice: True,
    "output_scores": lambda dice: True,
    "output_logits": lambda dice: True,
}
RARE = {"num_beams": 2, "is_causal": False, "output_hidden_states": True, "guidance_scale": 1.5, "do_sample": True}


def scenario(seed, model, ours):
    """Returns all that the caller and the callbacks can see."""
    dice, seen = random.Random(seed), []
    settings = {name: make(dice) for name, make in SETTINGS.items() if dice.random() < 0.3}
    settings |= {name: value for name, value in RARE.items() if dice.random() < 0.07}
    if "do_sample" in settings:  # a seed gives other draws than stock's
        settings |= {"top_k": 1, "num_beams": 1}
    lengths = [dice.randint(1, 12) for _ in range(1 if "guidance_scale" in settings else dice.randint(1, 3))]
    kind = None if settings.get("num_beams", 1) > 1 else dice.choice([None, "ours", "dynamic", "static"])
    cache = kind and (fastdecode.Cache() if ours and kind == "ours" else DynamicCache(config=model.config))
    if kind == "static":
        cache = StaticCache(config=model.config, max_cache_len=48)
    drafts = dice.choice([{}, {}, {"prompt_lookup_num_tokens": 4}])
    weight = dice.choice([each for each in model.parameters() if each.dim() == 2])

    def scale_values():
        for layer in cache.layers if cache is not None and cache.get_seq_length() else ():
            if getattr(layer, "values", None) is not None:
                layer.values *= 0.5

    actions = [
        lambda: seen.append(cache is not None and int(cache.get_seq_length())),
        scale_values,
        lambda: weight.data.mul_(-1),
        lambda: setattr(weight, "data", weight.data.flip(0)),
        lambda: model.model.layers[0].register_forward_pre_hook(lambda _, inputs: (0.5 * inputs[0], *inputs[1:])),
    ]

    def meddler():
        action, chance, own = dice.choice(actions), dice.choice([0.2, 0.6]), random.Random(dice.random())
        return lambda: own.random() < chance and action()

    process, judge, stream, modulus = meddler(), meddler(), meddler(), dice.randint(5, 15)
    callbacks = {
        "logits_processor": [lambda ids, scores: (process(), seen.append(scores.clone()), scores.roll(1, 1))[2]],
        "stopping_criteria": [lambda ids, scores: (judge(), ids[:, -1] % modulus == 0)[1]],
        "streamer": Streamer(stream) if settings.get("num_beams", 1) == 1 else None,
    }
    settings |= {name: callback for name, callback in callbacks.items() if dice.random() < 0.4}
    if dice.random() < 0.1:
        settings["stopping_criteria"] = [MaxLengthCriteria(max(lengths) + dice.randint(1, 14))]
    settings |= drafts if ours and not RARE.keys() & settings.keys() else {}
    output = model.generate(
        **prompts(*lengths, seed=seed),
        max_new_tokens=dice.randint(4, 12),
        return_dict_in_generate=True,
        past_key_values=cache,
        **settings,
    )
    return output.sequences, output.scores, output.logits, seen, cache is not None and int(cache.get_seq_length())


@pytest.mark.parametrize("name", ["llama", "mistral", "nemotron_h"])
def test_no_difference_comes_without_a_warning(name, seeds=range(50)):
    unwarned = 0
    for seed in seeds:
        model, stock = pair(name, {"time_step_min": 1e-9}, strict=False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            expected, actual = scenario(seed, stock, False), scenario(seed, model, True)
        causes = [str(each.message) for each in caught if "fastdecode" in str(each.message)]
        unwarned += not causes
        if all("falling back" in cause for cause in causes):  # a fallback, too, gives stock's result
            torch.testing.assert_close(
                actual, expected, atol=2e-3, rtol=1e-3, msg=lambda text, seed=seed: f"seed {seed}: {text}"
            )
    assert unwarned > len(seeds) / 2
