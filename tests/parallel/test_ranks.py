"""Tensor parallelism, on two gloo processes over 127.0.0.1. on_two_ranks.py holds the tests that they run."""

import os
import re
import subprocess
import sys
import time

import pytest
from transformers.distributed import DistributedConfig

import fastdecode
from tests.checkpoints.writers import write
from tests.models import build
from tests.support import LOOPBACK, torchrun


def test_two_ranks_under_torchrun():
    done = torchrun(2, "-m", "pytest", "-xq", "-p", "no:cacheprovider", "tests/parallel/on_two_ranks.py")
    summaries = re.findall(r"\d+ passed", done.stdout)
    assert done.returncode == 0 and len(summaries) == 2, done.stdout[-8000:] + done.stderr[-2000:]


DIES = """
import os, sys, time, fastdecode, torch
from transformers.distributed import DistributedConfig
folder, rank = sys.argv[1], int(sys.argv[2])
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
model = fastdecode.load(folder, distributed_config=DistributedConfig(tp_size=2), strict=True)
def die(*_):
    if rank == 1:
        print(time.time(), flush=True)
        os.kill(os.getpid(), 9)
model.model.layers[1].register_forward_pre_hook(die)
model.generate(torch.tensor([[3, 4]]), max_new_tokens=4)
"""


def test_a_rank_ends_with_an_error_when_another_is_killed(tmp_path):
    """torchrun would stop the other rank itself, so this starts them without it."""
    build("llama", vocab_size=102).save_pretrained(tmp_path)
    options = {"env": os.environ | LOOPBACK, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", DIES, tmp_path, str(rank)], **options) for rank in range(2)]
    try:
        (_, error), (died, _) = (rank.communicate(timeout=300) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert ranks[0].returncode == 1 and "another rank has ended or has stopped answering" in error, error
    assert time.time() - float(died) < 60


def split(folder, size, **options):
    return fastdecode.load(folder, distributed_config=DistributedConfig(tp_size=size), **options)


def test_sizes_that_do_not_divide_are_refused_before_any_weight_is_needed(tmp_path):
    build("nemotron_h", vocab_size=120, intermediate_size=60).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"tp_size=4 doesn't divide the Mamba2 heads \(6\).* are 1, 2\.$"):
        split(tmp_path, 4)
    build("falcon_7b", vocab_size=120).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"the attention heads \(6\).* are 1, 2, 3, 6\.$"):
        split(tmp_path, 4)


def test_a_packed_weight_is_split_between_its_groups(tmp_path):
    write(tmp_path, "llama", "awq", vocab_size=120, num_attention_heads=4, head_dim=32, intermediate_size=64)
    with pytest.raises(ValueError, match=r"width of an MLP \(64, in multiples of 32 as it is quantised\).* 1, 2\.$"):
        split(tmp_path, 4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {}, "needs 2 processes, but the world size is 1.*torchrun --nproc-per-node 2"),
        ("llama", {"device_map": "auto"}, "excludes a device_map"),
        ("falcon_alibi", {}, "ALiBi"),
        ("zamba2", {}, "can't split"),
    ],
)
def test_what_cannot_be_split_is_refused(tmp_path, name, options, message):
    build(name, vocab_size=102).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        split(tmp_path, 2, **options)


def test_one_rank_is_an_ordinary_load_and_other_parallelism_is_refused(tmp_path):
    build("llama").save_pretrained(tmp_path)
    assert "split" not in fastdecode.explain(split(tmp_path, 1))
    with pytest.raises(ValueError, match="sets fsdp_size"):
        fastdecode.load(tmp_path, distributed_config=DistributedConfig(fsdp_size=2))
