"""One rank of a training run with rollouts. test_model.py launches it under torchrun."""

import torch
import torch.distributed as distributed

from tests.models import assert_matches_oracle, generate, pair, prompts

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    model, stock = pair("nemotron_h")
    replica = torch.nn.parallel.DistributedDataParallel(model.train())
    optimiser = torch.optim.SGD(replica.parameters(), lr=0.1)
    batch = prompts(5 + rank, seed=rank)
    text = model.generate(**batch, max_new_tokens=4 + rank)
    replica(text, labels=text, use_cache=False).loss.backward()
    optimiser.step()
    stock.load_state_dict(model.state_dict())
    assert_matches_oracle(generate(model, batch, output_logits=True), stock, batch["attention_mask"])
    print(f"rank {rank} matches the oracle")
    distributed.destroy_process_group()
