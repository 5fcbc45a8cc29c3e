"""Plants faults in the step, and prints what Inductor's code shows of them, as JSON. It needs a process of its own."""

import json
from unittest import mock

from fastdecode.engine.graphs import compiled
from fastdecode.engine.steps import decode
from tests.rehearsal import inductor
from tests.rehearsal.models import toy


def visits_the_host(decoder, layers, batch, context, sampled):
    decode(decoder, layers, batch, context, sampled)
    batch.uniform.copy_((batch.logits[:, 0].cpu() + 1).cuda().softmax(-1)[:, 0])


def copies_a_state(decoder, layers, batch, context, sampled):
    state = layers[0]["ssm"]
    before = state.clone()
    decode(decoder, layers, batch, context, sampled)
    state.add_(before)


def main():
    plants = {
        "sound": ("greedy", inductor, "decode", decode),
        "partitions": ("greedy", inductor, "decode", visits_the_host),
        "copies state": ("greedy", inductor, "decode", copies_a_state),
        "aren't static": ("opaque", compiled, "mark_static", lambda *_: None),
    }
    findings = {}
    for name, (part, *plant) in plants.items():
        with mock.patch.object(*plant):
            findings[name] = inductor.faults(inductor.lower(toy("mamba2-130m"), part))
    print(json.dumps(findings))


if __name__ == "__main__":
    main()
