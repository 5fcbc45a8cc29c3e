// The op in fastdecode/ops/ssm.py.
// A task is one head of one row, through all of its tokens, so its state stays in the CPU's cache.
// Mamba2's prompts go by chunks, and all else token by token.
#include "chunks.h"
#include "functions.h"
#include "slots.h"
#include "team.h"

namespace fastdecode {
namespace {

constexpr int kRowsAtOnce = 4;  // rows of a state that share each load of B and C
constexpr Index kPrefetchBytes = 4096;

class Head {
 public:
  Head(const Call& call, Team& team)
      : out_(call.tensors[0]),
        x_(call.tensors[1]),
        state_(call.tensors[2]),
        dt_(call.tensors[3]),
        A_(call.tensors[4]),
        B_(call.tensors[5]),
        C_(call.tensors[6]),
        D_(call.tensors[7]),
        z_(call.tensors[8]),
        dt_bias_(call.tensors[9]),
        counts_(call.tensors[10]),
        slots_(call.tensors[11]),
        starts_(call.tensors[12]),
        a_is_log_(call.scalars[0] != 0),
        softplus_(call.scalars[1] != 0),
        commit_(call.scalars[4] != 0),
        dt_min_(float(call.scalars[2])),
        dt_max_(float(call.scalars[3])),
        head_dim_(x_.size[3]),
        size_(state_.size[3]),
        rows_(round_up(head_dim_, kLanes)),
        stride_(round_up(size_, kLanes)),
        one_decay_(A_.size[1] == 1 && A_.size[2] == 1 && dt_.size[3] == 1 && (!dt_bias_ || dt_bias_.size[1] == 1)),
        in_place_(commit_ && state_.dtype == Dtype::f32 && rows_ == head_dim_ && stride_ == size_),
        padded_state_(team.local<float>(in_place_ ? 0 : rows_ * stride_)),
        rates_(team.local<float>(one_decay_ ? 1 : rows_ * stride_)),
        steps_(team.local<float>(rows_)),
        inputs_(team.local<float>(rows_)),
        skips_(team.local<float>(rows_)),
        b_(team.local<float>(stride_)),
        c_(team.local<float>(stride_)),
        chunks_({out_, x_, state_, counts_, slots_, starts_, one_decay_ ? B_.size[2] : 0, size_, false, commit_},
                team) {}

  void run_chunks(Team& team) const {
    const auto read = [&](Index row, Index token, Index group, float* query, float* key) {
      for (const auto& [from, to] : {std::pair{&C_, query}, {&B_, key}}) {
        for (Index n = 0; n < size_; n += kLanes) {
          prefetch(from->at<float>(row, token, group) + n, 4 * from->stride[1] * sizeof(float));
          store(to + n, load(from->at<float>(row, token, group) + n, size_ - n));
        }
      }
    };
    chunks_.run(team, read, [&](Chunk& chunk) { read_steps(chunk); }, [&](const Chunk& chunk) { gate_results(chunk); });
  }

  void scan(Index row, Index head) const {
    const auto [batch, start, tokens] = find_span(x_, starts_, counts_, row);
    const auto [slot, count] = find_place(state_, counts_, slots_, row, tokens);
    for (Index t = count; t < tokens; ++t) std::memset(out_.at<float>(batch, start + t, head), 0, head_dim_ * 4);
    if (!count || chunks_.serves(count)) return;

    const Index first = state_.offset(slot, head);
    read_parameters(head);
    float* state = in_place_ ? state_.at<float>() + first : padded_state_;
    if (!in_place_) {
      each_vec(rows_, [&](Index p, Index n, Index left) {
        store(state + p * stride_ + n, left ? load(state_, first + p * size_ + n, left) : Vec{});
      });
    }
    for (Index token = start; token < start + count; ++token) {
      const bool cold = token == start;
      read_token(batch, token, head);
      one_decay_ ? update<true>(batch, token, head, state, cold) : update<false>(batch, token, head, state, cold);
    }
    if (commit_ && !in_place_) {
      each_vec(head_dim_, [&](Index p, Index n, Index left) {
        store(state_, first + p * size_ + n, load(state + p * stride_ + n), left);
      });
    }
  }

 private:
  // Calls body(p, n, count) for each vector of `rows` rows. Row p has `count` elements left, or 0 if it is padding.
  template <class Body>
  void each_vec(Index rows, Body&& body) const {
    for (Index p = 0; p < rows; ++p) {
      for (Index n = 0; n < size_; n += kLanes) body(p, n, p < head_dim_ ? size_ - n : 0);
    }
  }

  static Index step_along(const Tensor& tensor, int dim) { return tensor.size[dim] > 1 ? tensor.stride[dim] : 0; }

  void read_parameters(Index head) const {
    for (Index p = 0; p < rows_; p += kLanes) {
      store(skips_ + p, D_ ? load(D_, D_.broadcast(head, p), head_dim_ - p, step_along(D_, 1)) : Vec{});
    }
    if (one_decay_) {
      const float rate = element(A_, A_.offset(head));
      rates_[0] = a_is_log_ ? -std::exp(rate) : rate;
      return;
    }
    each_vec(rows_, [&](Index p, Index n, Index left) {
      const Vec rate = left ? load(A_, A_.broadcast(head, p, n), left, step_along(A_, 2)) : Vec{};
      store(rates_ + p * stride_ + n, a_is_log_ ? -exp(rate) : rate);
    });
  }

  // Δ for the channels from `p` on.
  Vec steps(Index row, Index token, Index head, Index p) const {
    const Index count = one_decay_ ? 1 : head_dim_ - p;
    Vec dt = load(dt_, dt_.broadcast(row, token, head, p), count, step_along(dt_, 3));
    if (dt_bias_) dt += load(dt_bias_, dt_bias_.broadcast(head, p), count, step_along(dt_bias_, 1));
    return bounded(dt);
  }

  Vec bounded(Vec dt) const {
    if (softplus_) dt = softplus(dt);
    dt = dt < dt_min_ ? splat(dt_min_) : dt;
    return dt > dt_max_ ? splat(dt_max_) : dt;
  }

  void read_steps(Chunk& chunk) const {
    read_parameters(chunk.head);
    chunk.skips = skips_;
    const float bias = dt_bias_ ? element(dt_bias_, dt_bias_.broadcast(chunk.head, 0)) : 0.0f;
    for (Index t = 0; t < chunk.count; t += kLanes) {
      const Index at = dt_.broadcast(chunk.batch, chunk.first + t, chunk.head);
      const Vec dt = bounded(load(dt_, at, chunk.count - t, step_along(dt_, 1)) + bias);
      store(chunk.rates + t, dt);
      store(chunk.decays + t, exp(dt * rates_[0]));
    }
  }

  void gate_results(const Chunk& chunk) const {
    for (Index token = chunk.first; z_ && token < chunk.first + chunk.count; ++token) {
      float* results = out_.at<float>(chunk.batch, token, chunk.head);
      const float* z = z_.at<float>(chunk.batch, token, chunk.head);
      for (Index p = 0, left = head_dim_; left > 0; p += kLanes, left -= kLanes)
        store(results + p, load(results + p, left) * silu(load(z + p, left)), left);
    }
  }

  // Adds the skip to the results from channel `first` on, gates them, and stores them.
  INLINE void finish(Index row, Index token, Index head, Index first, Vec y) const {
    const Index left = head_dim_ - first;
    y += load(skips_ + first) * load(x_.at<float>(row, token, head) + first, left);
    if (z_) y *= silu(load(z_.at<float>(row, token, head) + first, left));
    store(out_.at<float>(row, token, head) + first, y, left);
  }

  void read_token(Index row, Index token, Index head) const {
    for (Index p = 0; p < (one_decay_ ? 1 : rows_); p += kLanes) store(steps_ + p, steps(row, token, head, p));
    const float* x = x_.at<float>(row, token, head);
    for (Index p = 0; p < rows_; p += kLanes) {
      prefetch(x + p, x_.stride[1] * 4);
      if (z_) prefetch(z_.at<float>(row, token, head) + p, z_.stride[1] * 4);
      store(inputs_ + p, load(x + p, head_dim_ - p) * (one_decay_ ? splat(steps_[0]) : load(steps_ + p)));
    }
    const Index group = head / (x_.size[2] / B_.size[2]);
    const float *b = B_.at<float>(row, token, group), *c = C_.at<float>(row, token, group);
    for (Index n = 0; n < size_; n += kLanes) {
      prefetch(b + n, B_.stride[1] * 4);
      prefetch(c + n, C_.stride[1] * 4);
      store(b_ + n, load(b + n, size_ - n));
      store(c_ + n, load(c + n, size_ - n));
    }
  }

  template <bool OneDecay>
  void update(Index row, Index token, Index head, float* state, bool cold) const {
    const Vec shared_decay = exp(splat(steps_[0] * rates_[0]));
    const Index stride = stride_;
    const float *b = b_, *c = c_, *inputs = inputs_, *rates = rates_, *steps = steps_;
    for (Index first = 0; first < rows_; first += kLanes) {
      Vec totals[kLanes];
      for (Index block = 0; block < kLanes; block += kRowsAtOnce) {
        const Index p = first + block;
        Vec sums[kRowsAtOnce] = {}, input[kRowsAtOnce];
        UNROLL for (int r = 0; r < kRowsAtOnce; ++r)
          input[r] = splat(inputs[p + r]);
        for (Index n = 0; n < stride; n += kLanes) {
          const Vec b_part = load(b + n), c_part = load(c + n);
          UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
            const Index at = (p + r) * stride + n;
            if (cold) prefetch(state + at, kPrefetchBytes);
            const Vec decay = OneDecay ? shared_decay : exp(steps[p + r] * load(rates + at));
            const Vec updated = load(state + at) * decay + input[r] * b_part;
            store(state + at, updated);
            sums[r] += updated * c_part;
          }
        }
        UNROLL for (int r = 0; r < kRowsAtOnce; ++r)
          totals[block + r] = sums[r];
      }
      finish(row, token, head, first, sum_each<kLanes>(totals));
    }
  }

  const Tensor &out_, &x_, &state_, &dt_, &A_, &B_, &C_, &D_, &z_, &dt_bias_, &counts_, &slots_, &starts_;
  const bool a_is_log_, softplus_, commit_;
  const float dt_min_, dt_max_;
  const Index head_dim_, size_, rows_, stride_;
  const bool one_decay_, in_place_;
  float *const padded_state_, *const rates_, *const steps_, *const inputs_, *const skips_, *const b_, *const c_;
  const Chunks chunks_;
};

}  // namespace

void ssm(const Call& call, Team& team) {
  const Head worker(call, team);
  const Tensor &x = call.tensors[1], &starts = call.tensors[12];
  const Index heads = x.size[2], count = count_rows(x, starts) * heads;
  // Packed rows differ in length, and one thread mustn't get all the heads of the longest.
  const Index together = starts ? 1 : ceil_div(count, 4 * team.threads());
  worker.run_chunks(team);
  team.each(count, together, [&](Index i) { worker.scan(i / heads, i % heads); });
}

}  // namespace fastdecode
