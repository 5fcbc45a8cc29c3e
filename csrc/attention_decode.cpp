// Attention for one token a row, or a draft's few. A task reads a share of the keys that one token sees of one KV head,
// once, for all of its query heads.
#include "attention.h"
#include "dots.h"
#include "lookahead.h"

namespace fastdecode {
namespace {

constexpr Index kScored = 256;  // keys scored at a time
// The most runs that those can lie in: whole pages, a part of one at either end, and the new tokens.
constexpr Index kMostRuns = kScored / kSmallestPage + 3;
constexpr int kHeadsAtOnce = kRegisters > 16 ? 4 : 3, kVecsAtOnce = 4;
// How often `mix` calls its Lookahead for each key.
template <class T>
constexpr Index kFetches = ceil_div(kVecsAtOnce * kLanes * sizeof(T), 128);

// mixed[head] += Σ weights[head][key]·values[key], for Vecs vectors of channels, of which `channels` exist.
template <class T, int Heads, int Vecs, bool Whole>
void mix(const T* values, Index keys, Index head_dim, Index channels, Lookahead& lookahead, const float* weights,
         float* mixed, Index stride) {
  Vec totals[Heads][Vecs] = {};
  Lookahead fetch = lookahead;
  for (Index key = 0; key < keys; ++key, values += head_dim) {
    UNROLL for (int i = 0; i < kFetches<T>; ++i)
      fetch();
    Vec shares[Heads];
    UNROLL for (int h = 0; h < Heads; ++h)
      shares[h] = splat(weights[h * kScored + key]);
    UNROLL for (int v = 0; v < Vecs; ++v) {
      const Vec value = Whole ? load(values + v * kLanes) : load(values + v * kLanes, channels - v * kLanes);
      UNROLL for (int h = 0; h < Heads; ++h)
        totals[h][v] += shares[h] * value;
    }
  }
  UNROLL for (int h = 0; h < Heads; ++h) {
    UNROLL for (int v = 0; v < Vecs; ++v) {
      float* to = mixed + h * stride + v * kLanes;
      store(to, load(to) + totals[h][v]);
    }
  }
  lookahead = fetch;
}

void mix_all(const Attention& op, const Run& run, const Run& next, const float* weights, float* mixed, Index stride) {
  with_cache_type(op.keys.dtype, [&](auto type) {
    using T = decltype(type);
    const Index passes = ceil_div(op.group, kHeadsAtOnce) * ceil_div(op.head_dim, kVecsAtOnce * kLanes);
    Lookahead fetch(next.keys, next.count * op.key_bytes, run.count * passes * kFetches<T>);
    for (Index head = 0; head < op.group; head += kHeadsAtOnce) {
      for (Index i = 0; i < op.head_dim; i += kVecsAtOnce * kLanes) {
        const Index channels = least(kVecsAtOnce * kLanes, op.head_dim - i);
        with_constant<kHeadsAtOnce>(op.group - head, [&](auto heads) {
          with_constant<kVecsAtOnce>(ceil_div(channels, kLanes), [&](auto vecs) {
            constexpr int kHeads = decltype(heads)::value, kVecs = decltype(vecs)::value;
            const auto kernel = channels % kLanes ? mix<T, kHeads, kVecs, false> : mix<T, kHeads, kVecs, true>;
            kernel(reinterpret_cast<const T*>(run.values) + i, run.count, op.head_dim, channels, fetch,
                   weights + head * kScored, mixed + head * stride + i, stride);
          });
        });
      }
    }
  });
}

// What a task reads: one of `splits` shares of the keys that a token sees.
struct Share {
  Share(const Attention& op, Index task, Index splits)
      : row(task / splits / op.kv_heads / op.tokens),
        token(task / splits / op.kv_heads % op.tokens),
        head(task / splits % op.kv_heads),
        split(task % splits),
        exists(row < op.batch && token < op.count(row)) {
    if (!exists) return;
    const Index end = op.length(row) + token + !op.only_cached, seen = least(end, op.window), first = end - seen;
    from = first + seen * split / splits, to = first + seen * (split + 1) / splits;
    if (to > from) block = round_up(ceil_div(to - from, ceil_div(to - from, kScored)), kSmallestPage);
  }

  const Index row, token, head, split;
  const bool exists;
  Index from = 0, to = 0;
  Index block = 0;  // keys; its blocks are about equal, so that each has time to prefetch the next
};

// The keys that are scored together.
struct Block {
  Run runs[kMostRuns];
  Index found = 0, count = 0;

  void find(const Attention& op, const Share& share, Index position) {
    const Index end = least(share.to, position + share.block);
    for (found = count = 0; position + count < end; count += runs[found++].count)
      runs[found] = op.run_at(share.row, share.head, position + count, end);
  }
};

// A softmax in progress: Σ e^(score - peak) in `total`, and the values summed with those weights beside it.
struct Running {
  float peak, total;
};

// Turns scores into weights in place, and rescales what has been mixed so far if the peak has risen.
void soften(float* scores, Index keys, Running& running, float* mixed, Index stride) {
  for (Index i = keys; i < round_up(keys, kLanes); ++i) scores[i] = -INFINITY;
  Vec peaks = splat(running.peak), total{};
  for (Index i = 0; i < keys; i += kLanes) peaks = larger(load(scores + i), peaks);
  const float peak = largest(peaks), fade = exp(splat(running.peak - peak))[0];
  for (Index i = 0; i < keys; i += kLanes) {
    const Vec weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  for (Index i = 0; i < stride; i += kLanes) store(mixed + i, load(mixed + i) * fade);
  running = {peak, running.total * fade + sum(total)};
}

}  // namespace

void attend_few(const Attention& op, Team& team) {
  const Index heads = op.batch * op.tokens * op.kv_heads, stride = round_up(op.head_dim, kLanes);
  const Index splits = heads % team.threads() == 0 || heads > 8 * team.threads() ? 1 : team.threads();
  const Dots dots(op.keys.dtype, op.head_dim, op.group, op.group > 1);
  float* all_mixed = team.shared<float>(heads * splits * op.group * stride);
  Running* all_running = team.shared<Running>(heads * splits * op.group);
  float* rotated = team.local<float>(op.head_dim);
  float* queries = team.local<float>(op.group * dots.stride());
  float* scores = team.local<float>(op.group * kScored);

  team.run(heads * splits, [&](Index task) {
    const Share share(op, task, splits);
    if (!share.exists) return;
    const Index head = share.head;
    // So that memory never waits for arithmetic, scoring prefetches the block's values, and mixing the next one's keys.
    // After the last block come those of the task that this thread is likely to get.
    Block blocks[2], *block = blocks, *next = blocks + 1;
    block->find(op, share, share.from);
    for (Index i = 0; task < team.threads() && i < block->found; ++i) {
      for (Index line = 0; line < block->runs[i].count * op.key_bytes; line += 64)
        prefetch<2>(block->runs[i].keys, line);
    }
    float* mixed = all_mixed + task * op.group * stride;
    Running* running = all_running + task * op.group;
    std::memset(mixed, 0, op.group * stride * sizeof(float));
    for (Index member = 0; member < op.group; ++member) {
      running[member] =
          share.split ? Running{-1e30f, 0.0f} : Running{op.first_peak(head, member), op.sinks ? 1.0f : 0.0f};
      dots.arrange(op.query(share.row, share.token, head, member, rotated), queries + member * dots.stride());
    }
    for (Index position = share.from; position < share.to; position += block->count, std::swap(block, next)) {
      const Index count = block->count;
      if (position + count < share.to) {
        next->find(op, share, position + count);
      } else {
        const Share later(op, task + team.threads(), splits);
        next->find(op, later, later.from);
      }
      for (Index i = 0; i < block->found; ++i) {
        const Run& run = block->runs[i];
        const Index to_values = reinterpret_cast<intptr_t>(run.values) - reinterpret_cast<intptr_t>(run.keys);
        dots.multiply(run.keys, run.count, queries, scores + (run.position - position), kScored, to_values);
      }
      for (Index member = 0; member < op.group; ++member) {
        float* own = scores + member * kScored;
        for (Index key = 0; op.cap && key < count; key += kLanes) store(own + key, soft_cap(load(own + key), op.cap));
        for (Index key = 0; op.key_bias && key < count; ++key) own[key] += op.bias(head, member, position + key);
        soften(own, count, running[member], mixed + member * stride, stride);
      }
      for (Index i = 0; i < block->found; ++i) {
        const Run& run = block->runs[i];
        mix_all(op, run, i < next->found ? next->runs[i] : Run{}, scores + (run.position - position), mixed, stride);
      }
    }
  });

  team.each(heads * op.group, 64, [&](Index index) {
    const Index head = index / op.group, first = head * splits * op.group + index % op.group;
    const Index row = head / op.kv_heads / op.tokens, token = head / op.kv_heads % op.tokens;
    if (token >= op.owned(row)) return;
    float* to = op.at(op.out, row, token, head % op.kv_heads, index % op.group);
    std::memset(to, 0, op.head_dim * sizeof(float));
    if (token >= op.count(row) || (op.only_cached && !op.length(row))) return;
    float peak = -1e30f, total = 0;
    for (Index split = 0; split < splits; ++split) peak = std::fmax(peak, all_running[first + split * op.group].peak);
    const auto share = [&](Index part) { return exp(splat(all_running[part].peak - peak))[0]; };
    for (Index split = 0; split < splits; ++split) {
      total += share(first + split * op.group) * all_running[first + split * op.group].total;
    }
    for (Index split = 0; split < splits; ++split) {
      const Index part = first + split * op.group;
      const float weight = share(part) / total;
      for (Index i = 0; i < op.head_dim; i += kLanes) {
        store(to + i, load(to + i, op.head_dim - i) + weight * load(all_mixed + part * stride + i), op.head_dim - i);
      }
    }
  });
}

}  // namespace fastdecode
