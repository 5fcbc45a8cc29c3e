"""A save over earlier contents leaves either those or the whole new checkpoint."""

import errno
import json
import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import fastdecode
from tests.checkpoints.writers import configure, write
from tests.models import build, prompts


def logits(model):
    return model.eval()(**prompts(5)).logits


def assert_holds(folder, model):
    torch.testing.assert_close(logits(fastdecode.load(folder)), logits(model))


def readable(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def modelopt(folder, shards=1):
    """A checkpoint whose settings are in a file of their own, beside a file of the user's."""
    write(folder, "llama", "modelopt-fp8", shards)
    configure(folder, quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    (folder / "notes.txt").write_text("mine")
    return fastdecode.load(folder)


def with_adapter(model, rank=2):
    peft = pytest.importorskip("peft")
    model.add_adapter(peft.LoraConfig(r=rank, target_modules=["q_proj"], init_lora_weights=False))
    return model


@pytest.mark.parametrize("adapter", [False, True], ids=["model", "adapter"])
def test_a_kill_at_any_moment_leaves_the_old_files_or_the_new(tmp_path, monkeypatch, adapter):
    folder = tmp_path / "folder"
    model = modelopt(folder)
    if adapter:
        with_adapter(fastdecode.load(folder), rank=4).save_pretrained(folder)
        with_adapter(model)
    old = readable(folder)
    moments = []

    def watched(function):
        def call(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments)), symlinks=True))
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        model.save_pretrained(folder, max_shard_size="30KB")
    new = readable(folder)
    found = [readable(moment) for moment in moments]
    turn = found.index(new)
    assert turn > 2 and found == [old] * turn + [new] * (len(found) - turn)
    assert_holds(moments[turn], model)
    assert_holds(moments[turn - 1], fastdecode.load(moments[0]))
    for moment in moments[turn - 1 : turn + 1]:  # the next save clears up
        model.save_pretrained(moment, max_shard_size="30KB")
        assert sorted(os.listdir(moment)) == sorted(new) and not any(path.is_symlink() for path in moment.iterdir())


@pytest.mark.parametrize("failing", ["transformers.modeling_utils.safe_save_file", "os.replace"])
def test_a_failure_leaves_the_folder_as_it_was(tmp_path, monkeypatch, failing):
    model, replace, calls = modelopt(tmp_path), os.replace, []
    old = readable(tmp_path)

    def fail(*args, **kwargs):
        calls.append(args)
        if failing != "os.replace" or len(calls) == 3:
            raise OSError(errno.ENOSPC, "the disk is full")
        replace(*args, **kwargs)

    monkeypatch.setattr(failing, fail)
    with pytest.raises(OSError, match="disk is full"):
        model.save_pretrained(tmp_path)
    assert readable(tmp_path) == old and sorted(os.listdir(tmp_path)) == sorted(old)


@pytest.mark.parametrize("links", [True, False], ids=["links", "no links"])
def test_each_save_hides_nothing_of_the_next(tmp_path, monkeypatch, links):
    def unsupported(*args, **kwargs):
        raise OSError(errno.EPERM, "no links here")

    if not links:
        monkeypatch.setattr(os, "symlink", unsupported)
    modelopt(tmp_path, shards=3)
    plain = fastdecode.patch(build("llama", seed=1))
    quantised = fastdecode.quantize(build("llama", seed=2), "int8")
    unpatched = fastdecode.unpatch(fastdecode.patch(fastdecode.quantize(build("llama", seed=3), "int8")))
    for model, size in [(plain, "1GB"), (quantised, "20KB"), (unpatched, "1GB"), (plain, "30KB"), (quantised, "1GB")]:
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert_holds(tmp_path, model)
        torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))
    assert sorted(os.listdir(tmp_path)) == ["config.json", "generation_config.json", "model.safetensors", "notes.txt"]


def test_files_that_the_folder_only_links_to_are_left_alone(tmp_path):
    modelopt(tmp_path / "blobs")
    old = readable(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in old:
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    model = fastdecode.quantize(build("llama"), "int8")
    model.save_pretrained(tmp_path / "snapshot")
    assert_holds(tmp_path / "snapshot", model)
    assert readable(tmp_path / "blobs") == old


def test_variants_share_a_folder_only_if_they_can_share_its_config(tmp_path):
    first, second = (fastdecode.quantize(build("llama", seed), "int8") for seed in (0, 1))
    first.save_pretrained(tmp_path, max_shard_size="20KB")
    second.save_pretrained(tmp_path, variant="second", max_shard_size="20KB")
    with pytest.raises(ValueError, match="another variant"):
        fastdecode.patch(build("llama")).save_pretrained(tmp_path, variant="plain")
    assert_holds(tmp_path, first)
    torch.testing.assert_close(logits(fastdecode.load(tmp_path, variant="second")), logits(second))


def test_a_save_that_would_not_load_as_the_model_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    adapted = with_adapter(modelopt(tmp_path))
    adapted.save_pretrained(tmp_path)
    old = readable(tmp_path)
    model = fastdecode.quantize(build("llama"), "int8")
    with pytest.raises(ValueError, match="holds an adapter"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="max_shard_size"):
        adapted.save_pretrained(tmp_path, max_shard_size=100)
    with pytest.raises(NotADirectoryError, match="is a file"):
        model.save_pretrained(tmp_path / "notes.txt")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="under an adapter"):
        model.save_pretrained(tmp_path / "other")
    assert readable(tmp_path) == old


@pytest.mark.parametrize(
    "override",
    [
        lambda self, *args, **kwargs: LlamaForCausalLM.save_pretrained(self, *args, **kwargs),
        lambda self, path, *args, **kwargs: LlamaForCausalLM.save_pretrained(self, path, *args, **kwargs),
    ],
)
def test_a_class_with_its_own_save_pretrained(tmp_path, override):
    model = build("llama")
    model.__class__ = type("LlamaForCausalLM", (LlamaForCausalLM,), {"save_pretrained": override})
    fastdecode.quantize(model, "int8").save_pretrained(tmp_path, True, max_shard_size="10KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert fastdecode.load(tmp_path).lm_head.weight.equal(model.lm_head.weight)


def test_a_process_that_is_not_the_main_one_writes_nothing(tmp_path):
    fastdecode.quantize(build("llama"), "int8").save_pretrained(tmp_path, is_main_process=False)
    assert not list(tmp_path.iterdir())
