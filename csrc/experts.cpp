// The op in fastdecode/ops/experts.py.
// A task is a range of one chosen expert's outputs, for all the tokens that chose it.
#include "projection.h"

namespace fastdecode {
namespace {

// The (token, chosen expert) pairs, sorted by expert. `chosen` lists the experts in use, padded with -1 to `slots`.
struct Assignment {
  Assignment(Index pairs, Index experts, Team& team)
      : slots(least(pairs, experts)),
        places(team.shared<int32_t>(pairs)),
        ends(team.shared<int32_t>(experts)),
        chosen(team.shared<int32_t>(slots)) {}

  void sort(const int32_t* ids, Index pairs, Index experts) const {
    std::memset(ends, 0, experts * sizeof(int32_t));
    for (Index pair = 0; pair < pairs; ++pair) ++ends[clamp(ids[pair], 0, experts - 1)];
    Index slot = 0;
    for (int32_t expert = 0, start = 0; expert < experts; ++expert) {
      if (ends[expert]) chosen[slot++] = expert;
      start += std::exchange(ends[expert], start);
    }
    while (slot < slots) chosen[slot++] = -1;
    for (int32_t pair = 0; pair < pairs; ++pair) places[ends[clamp(ids[pair], 0, experts - 1)]++] = pair;
  }

  const Index slots;
  int32_t *const places, *const ends, *const chosen;
};

// Runs `whole`, whose first weight is the stack of all experts, on each pair with that pair's expert.
void project(const Projection& whole, const Assignment& assignment, Team& team) {
  const Index splits = assignment.slots >= 8 * team.threads() ? 1 : team.threads();
  const Index share = ceil_div(whole.outputs, splits), expert_rows = whole.outputs * (whole.gated ? 2 : 1);
  const auto part = [&](Index expert, Index first, Index tokens) {
    Projection op = whole;
    op.tokens = tokens, op.outputs = least(share, whole.outputs - first);
    op.weights[0] = whole.weights[0].slice(expert * expert_rows + first, op.outputs);
    if (op.gated) op.weights[1] = op.weights[0].slice(whole.outputs, op.outputs);
    return op;
  };
  Index shared = 0, local = 0;
  for (const Index tokens : {least(whole.tokens, kFewTokens), whole.tokens}) {
    Team sizing(1, nullptr, nullptr, nullptr);
    part(0, 0, tokens).run(sizing);
    shared = most(shared, sizing.shared_bytes()), local = most(local, sizing.local_bytes());
  }
  char* scratch = team.local<char>(shared + local);

  team.run(assignment.slots * splits, [&](Index task) {
    const Index expert = assignment.chosen[task / splits], first = task % splits * share;
    if (expert < 0 || first >= whole.outputs) return;
    const Index start = expert ? assignment.ends[expert - 1] : 0;
    Projection op = part(expert, first, assignment.ends[expert] - start);
    op.out += first, op.places = assignment.places + start;
    Progress progress;
    Team alone(1, &progress, scratch, scratch + shared);
    op.run(alone);
  });
}

// gpt-oss's gating of one pair's `2·inner` alternating gates and values.
void gate_clamped(const float* from, const Tensor& bias, Index expert, Index inner, float limit, float alpha,
                  float* to) {
  const auto biased = [&](Index i) {
    const Index first = least(i, 2 * inner), left = 2 * inner - first;
    return load(from + first, left) + (bias ? load(bias, expert * 2 * inner + first, left) : Vec{});
  };
  for (Index i = 0; i < inner; i += kLanes) {
    const Vec low = biased(2 * i), high = biased(2 * i + kLanes);
    Vec gate = evens(low, high), value = odds(low, high);
    gate = gate > limit ? splat(limit) : gate;
    value = value > limit ? splat(limit) : value < -limit ? splat(-limit) : value;
    store(to + i, gate * sigmoid(gate * alpha) * (value + 1.0f), inner - i);
  }
}

}  // namespace

void experts(const Call& call, Team& team) {
  const Tensor &out = call.tensors[0], &x = call.tensors[1], &ids = call.tensors[2], &shares = call.tensors[3];
  const Tensor &residual = call.tensors[4], &up_bias = call.tensors[5], &down_bias = call.tensors[6];
  const float limit = float(call.scalars[6]), alpha = float(call.scalars[7]);
  const Index count = Index(call.scalars[0]), inner = Index(call.scalars[1]), width = x.size[2];
  const Index tokens = x.size[0] * x.size[1], choices = ids.size[2], pairs = tokens * choices;
  const Packing packing = Packing(int(call.scalars[4]));
  const Assignment assignment(pairs, count, team);
  float *hidden = team.shared<float>(pairs * inner), *results = team.shared<float>(pairs * width);
  float* ungated = team.shared<float>(limit ? 2 * pairs * inner : 0);
  const auto expert_of = [&](Index pair) { return clamp(ids.at<int32_t>()[pair], 0, count - 1); };

  team.run(1, [&](Index) { assignment.sort(ids.at<int32_t>(), pairs, count); });
  Projection up{x.at<float>(), hidden, pairs, width, inner, inner, {Weight(&call.tensors[7], packing, width)}};
  up.activation = Activation(int(call.scalars[2])), up.gated = call.scalars[3] != 0, up.copies = choices;
  up.coarse = call.scalars[5] != 0;
  if (limit) {
    up.out = ungated, up.outputs = up.out_stride = 2 * inner;
    up.activation = Activation::none, up.gated = false;
  }
  project(up, assignment, team);
  if (limit) {
    team.each(pairs, 4, [&](Index pair) {
      gate_clamped(ungated + 2 * pair * inner, up_bias, expert_of(pair), inner, limit, alpha, hidden + pair * inner);
    });
  }
  Projection down{
      hidden, results, pairs, inner, width, width, {Weight(&call.tensors[7 + tensors_of(packing)], packing, inner)}};
  down.coarse = up.coarse;
  project(down, assignment, team);

  team.each(tokens, 4, [&](Index token) {
    for (Index i = 0; i < width; i += kLanes) {
      Vec y = residual ? load(residual.at<float>() + token * width + i, width - i) : Vec{};
      for (Index pair = token * choices; pair < (token + 1) * choices; ++pair) {
        const Vec bias = down_bias ? load(down_bias, expert_of(pair) * width + i, width - i) : Vec{};
        y += shares.at<float>()[pair] * (load(results + pair * width + i, width - i) + bias);
      }
      store(out.at<float>() + token * width + i, y, width - i);
    }
  });
}

}  // namespace fastdecode
