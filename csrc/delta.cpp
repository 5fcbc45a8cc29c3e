// The op in fastdecode/ops/delta.py.
// A task is one head of one row, through all of its tokens, so its state stays in the CPU's cache.
// Gated DeltaNet's prompts go by chunks, and all else token by token.
#include "chunks.h"
#include "functions.h"
#include "slots.h"
#include "team.h"

namespace fastdecode {
namespace {

constexpr int kVecsAtOnce = 4;  // columns of a state whose sums are held in registers

// One update, after a decay of the whole state by `decay`, or else of each of its rows by `decays`.
struct Token {
  const float *query, *probe;  // the query and the key, times `decays` if there are any
  const float *key, *value, *decays;
  float decay, rate, overlap;  // the last is query·key
};

// Turns the input `a` into a decay.
struct Gate {
  bool given, bounded;  // the first: `a` is the logarithm already
  float speed, lower_bound;

  Vec operator()(Vec a) const {
    return exp(given ? a : bounded ? lower_bound * sigmoid(speed * a) : -speed * softplus(a));
  }
};

// Multiplies `from` by `factor`, and if `unit` divides it by its L2 norm.
void rescale(const float* from, Index size, bool unit, float factor, float* to) {
  Vec squares{};
  for (Index i = 0; i < size; i += kLanes) squares += load(from + i, size - i) * load(from + i, size - i);
  const float scale = unit ? factor / std::sqrt(sum(squares) + 1e-6f) : factor;
  for (Index i = 0; i < size; i += kLanes) store(to + i, load(from + i, size - i) * scale);
}

// Updates Vecs vectors of columns from `first` on. One pass over the old state gives key·state and query·state.
template <int Vecs, bool ByChannel>
void update(const Token& token, float* state, Index rows, Index stride, Index first, Index columns, float* out) {
  Vec recalled[Vecs] = {}, answer[Vecs] = {}, change[Vecs];
  for (Index row = 0; row < rows; ++row) {
    UNROLL for (int v = 0; v < Vecs; ++v) {
      const Vec old = load(state + row * stride + first + v * kLanes);
      recalled[v] += old * token.probe[row];
      answer[v] += old * token.query[row];
    }
  }
  UNROLL for (int v = 0; v < Vecs; ++v) {
    const Index at = first + v * kLanes;
    change[v] = (load(token.value + at, columns - at) - recalled[v] * token.decay) * token.rate;
    store(out + at, answer[v] * token.decay + change[v] * token.overlap, columns - at);
  }
  const float whole = token.decay;
  for (Index row = 0; row < rows; ++row) {
    const float key = token.key[row], decay = ByChannel ? token.decays[row] : whole;
    UNROLL for (int v = 0; v < Vecs; ++v) {
      float* cell = state + row * stride + first + v * kLanes;
      store(cell, load(cell) * decay + change[v] * key);
    }
  }
}

template <bool ByChannel>
void update_all(const Token& token, float* state, Index rows, Index stride, Index columns, float* out) {
  for (Index first = 0; first < columns; first += kVecsAtOnce * kLanes) {
    with_constant<kVecsAtOnce>(ceil_div(columns - first, kLanes), [&](auto vecs) {
      update<vecs, ByChannel>(token, state, rows, stride, first, columns, out);
    });
  }
}

}  // namespace

void delta(const Call& call, Team& team) {
  const Tensor &out = call.tensors[0], &v = call.tensors[1], &state = call.tensors[2], &q = call.tensors[3];
  const Tensor &k = call.tensors[4], &a = call.tensors[5], &b = call.tensors[6], &A_log = call.tensors[7];
  const Tensor &dt_bias = call.tensors[8], &counts = call.tensors[9], &slots = call.tensors[10];
  const Tensor& starts = call.tensors[11];
  const Index heads = out.size[2], key_heads = q.size[2], columns = v.size[3], rows = k.size[3];
  const Index stride = round_up(columns, kLanes), group = heads / key_heads, updates = k.size[2] / key_heads;
  const bool by_channel = a.size[3] != group, commit = call.scalars[4] != 0;
  const bool in_place = commit && state.dtype == Dtype::f32 && stride == columns;
  const float most_rate = float(call.scalars[0]), scale = float(call.scalars[3]);
  const bool squashed = call.scalars[1] != 0, unit = call.scalars[2] != 0;
  float *query = team.local<float>(round_up(rows, kLanes)), *key = team.local<float>(round_up(rows, kLanes));
  float *decays = team.local<float>(round_up(rows, kLanes)), *probe = team.local<float>(round_up(rows, kLanes));
  float* faded_query = team.local<float>(round_up(rows, kLanes));
  float* copy = team.local<float>(in_place ? 0 : rows * stride);
  const auto rate_of = [&](Vec given) { return most_rate * (squashed ? sigmoid(given) : given); };
  const auto gate_of = [&](Index head) {
    return Gate{!A_log, call.scalars[5] != 0, A_log ? std::exp(element(A_log, head)) : 0, float(call.scalars[6])};
  };
  const auto shift_of = [&](Index head) { return dt_bias && !by_channel ? element(dt_bias, head) : 0; };

  const auto read_vectors = [&](Index row, Index token, Index key_head, float* own_query, float* own_key) {
    for (Index i = 0; i < rows; i += 16) {
      for (const Tensor* each : {&q, &k})
        prefetch(each->at<float>(row, token, key_head) + i, 4 * each->stride[1] * sizeof(float));
    }
    rescale(q.at<float>(row, token, key_head), rows, unit, scale, own_query);
    rescale(k.at<float>(row, token, key_head), rows, unit, 1.0f, own_key);
  };
  const auto read_gates = [&](Chunk& chunk) {
    for (Index t = 0; t < chunk.count; t += kLanes) {
      const auto own = [&](const Tensor& gates) {
        const Index at = gates.offset(chunk.batch, chunk.first + t, chunk.head / group, chunk.head % group);
        return load(gates, at, chunk.count - t, gates.stride[1]);
      };
      store(chunk.decays + t, gate_of(chunk.head)(own(a) + shift_of(chunk.head)));
      store(chunk.rates + t, rate_of(own(b)));
    }
  };
  const Index groups = by_channel || updates > 1 ? 0 : key_heads;
  const Chunks chunks({out, v, state, counts, slots, starts, groups, rows, true, commit}, team);
  chunks.run(team, read_vectors, read_gates, [](const Chunk&) {});

  team.run(count_rows(v, starts) * heads, [&](Index task) {
    const Index row = task / heads, head = task % heads;
    const Span span = find_span(v, starts, counts, row);
    const auto [slot, count] = find_place(state, counts, slots, row, span.tokens);
    for (Index t = span.first + count; t < span.first + span.tokens; ++t)
      std::memset(out.at<float>(span.batch, t, head), 0, columns * sizeof(float));
    if (!count || chunks.serves(count)) return;
    const Index stored = state.offset(slot, head);
    const float shift = shift_of(head);
    const Gate gate = gate_of(head);
    float* working = in_place ? state.at<float>() + stored : copy;
    const auto each_vec = [&](auto&& body) {
      for (Index r = 0; r < rows; ++r) {
        for (Index i = 0; i < columns; i += kLanes)
          body(stored + r * columns + i, working + r * stride + i, columns - i);
      }
    };
    // The state is read by columns, a pattern that hardware prefetchers don't follow.
    for (Index bytes = 0; in_place && bytes < rows * columns * 4; bytes += 64) prefetch<2>(working, bytes);
    if (!in_place) each_vec([&](Index from, float* to, Index left) { store(to, load(state, from, left)); });

    for (Index t = span.first; t < span.first + count; ++t) {
      const float* own_a = a.at<float>(span.batch, t, head / group) + head % group * (by_channel ? rows : 1);
      float* result = out.at<float>(span.batch, t, head);  // each update overwrites that of the one before
      rescale(q.at<float>(span.batch, t, head / group), rows, unit, scale, query);
      for (Index index = 0; index < updates; ++index) {
        const Index key_head = index * key_heads + head / group;
        rescale(k.at<float>(span.batch, t, key_head), rows, unit, 1.0f, key);
        Vec overlap{};
        for (Index i = 0; i < rows; i += kLanes) overlap += load(query + i) * load(key + i);
        const float rate = rate_of(splat(*b.at<float>(span.batch, t, key_head, head % group)))[0];
        const float* value = v.at<float>(span.batch, t, index * heads + head);
        if (index || !by_channel) {
          const float decay = index ? 1 : gate(splat(*own_a + shift))[0];
          const Token token{query, key, key, value, nullptr, decay, rate, sum(overlap)};
          update_all<false>(token, working, rows, stride, columns, result);
          continue;
        }
        for (Index i = 0; i < rows; i += kLanes) {
          const Vec decay =
              gate(load(own_a + i, rows - i) + (dt_bias ? load(dt_bias, head * rows + i, rows - i) : Vec{}));
          store(decays + i, decay);
          store(faded_query + i, load(query + i) * decay);
          store(probe + i, load(key + i) * decay);
        }
        const Token token{faded_query, probe, key, value, decays, 1, rate, sum(overlap)};
        update_all<true>(token, working, rows, stride, columns, result);
      }
    }
    if (commit && !in_place) each_vec([&](Index to, float* from, Index left) { store(state, to, load(from), left); });
  });
}

}  // namespace fastdecode
