#include "projection.h"

#include "dots.h"
#include "grouped_dots.h"
#include "packed_dots.h"
#include "panel.h"

namespace fastdecode {
namespace {

constexpr Index kTaskBytes = 3 << 16;  // smaller tasks lose time starting up, and larger ones balance badly
constexpr Index kTokensAtOnce = 512;   // bounds the packed activations
constexpr Index kBlockRows = 48;       // a multiple of kTileRows and of kLanes
constexpr Index kBlockDepth = 512;     // words; a block of weights and a slice of a panel share the L2 cache

class Runner {
 public:
  explicit Runner(const Projection& op)
      : op_(op), like_(op.weights[0]), width_(like_.width), order_(like_.order()), spare_(order_ ? width_ : 0) {}

  // Few tokens. Each thread normalises its own copy of them, which is quicker than waiting for a shared one.
  template <class Multiplier>
  void stream(const Multiplier& dots, Team& team) const {
    const Index tokens = op_.tokens, outputs = op_.outputs, most_rows = ceil_div(kTaskBytes, like_.row_bytes);
    const Index rounds = ceil_div(outputs, team.threads() * most_rows);
    const Index share = round_up(ceil_div(outputs, team.threads() * rounds), kLanes);
    const Index room = round_up(least(outputs, most_rows), kLanes);
    float* scratch = team.local<float>(most(width_ + spare_, dots.scratch_floats()));
    float* arranged = team.local<float>(tokens * dots.stride());
    float* sums = team.local<float>(tokens * room);
    float* ups = op_.gated ? team.local<float>(tokens * room) : sums;
    bool ready = false;
    team.run(ceil_div(outputs, share), [&](Index task) {
      each_part(task * share, least(outputs, (task + 1) * share), share, [&](const Part& part) {
        for (Index token = 0; !ready && token < tokens; ++token)
          dots.arrange(input(token, scratch), arranged + token * dots.stride());
        ready = true;
        dots.multiply(rows_of(part.weight, part), arranged, sums, share, scratch);
        if (op_.gated) dots.multiply(rows_of(1, part), arranged, ups, share, scratch);
        for (Index token = 0; token < tokens; ++token) {
          for (Index i = 0; i < part.rows; i += kLanes) {
            const Index at = token * share + i;
            finish(part, token, i, load(sums + at, part.rows - i), load(ups + at, part.rows - i));
          }
        }
      });
    });
  }

  // Many tokens: pack them once, then multiply a block of weights at a time.
  void tile(Team& team) const {
    const bool pairs = kHasPairs && like_.dtype == Dtype::bf16 && width_ % 2 == 0;
    const Index depth = pairs ? width_ / 2 : width_, outputs = op_.outputs;
    const Index panels = ceil_div(least(op_.tokens, kTokensAtOnce), kPanelLanes);
    const Index share = kBlockRows * ceil_div(outputs, kBlockRows * team.threads() * 8);
    Line* packed = team.shared<Line>(panels * depth);
    float* scratch = team.local<float>(most(kLanes * width_ + spare_, kBlockRows * kBlockDepth));
    Line* sums = team.local<Line>(panels * kBlockRows);
    Line* ups = op_.gated ? team.local<Line>(panels * kBlockRows) : sums;
    for (Index first = 0; first < op_.tokens; first += kTokensAtOnce) {
      const Packed tokens{packed, first, least(kTokensAtOnce, op_.tokens - first), depth, pairs};
      team.run(ceil_div(tokens.count, kLanes), [&](Index vec) {
        const Index start = first + vec * kLanes, count = least(kLanes, op_.tokens - start);
        const float* inputs[kLanes];
        for (Index lane = 0; lane < count; ++lane) inputs[lane] = input(start + lane, scratch + lane * width_);
        pack_panel(inputs, count, width_, pairs, packed + vec / kPanelVecs * depth, vec % kPanelVecs);
      });
      team.run(ceil_div(outputs, share), [&](Index task) {
        each_part(task * share, least(outputs, (task + 1) * share), kBlockRows, [&](const Part& part) {
          multiply_block(rows_of(part.weight, part), tokens, scratch, sums);
          if (op_.gated) multiply_block(rows_of(1, part), tokens, scratch, ups);
          finish_block(part, tokens, sums, ups);
        });
      });
    }
  }

 private:
  // Some rows of one weight, and where their results go.
  struct Part {
    Index weight, row, rows, output;
  };

  // Up to kTokensAtOnce tokens, packed into panels.
  struct Packed {
    Line* panels;
    Index first, count, depth;
    bool pairs;
  };

  // Calls `body` on the parts, of at most `limit` rows, that make up the outputs from `first` to `end`.
  template <class Body>
  void each_part(Index first, Index end, Index limit, Body&& body) const {
    for (Index weight = 0, start = 0; start < end; start += op_.weights[weight++].rows) {
      const Index stop = least(end, start + op_.weights[weight].rows);
      for (Index at = most(first, start); at < stop; at += limit)
        body(Part{weight, at - start, least(limit, stop - at), at});
    }
  }

  Weight rows_of(Index weight, const Part& part) const { return op_.weights[weight].slice(part.row, part.rows); }

  // The normalised input of a token, in the order of the columns. It is in `scratch` if it differs from x.
  const float* input(Index token, float* scratch) const {
    const float* x = op_.x + (op_.places ? op_.places[token] / op_.copies : token) * op_.x_stride;
    if (op_.norm) {
      op_.norm->apply(x, scratch + spare_, width_);
      x = scratch + spare_;
    }
    if (!order_) return x;
    for (Index i = 0; i < width_; ++i) scratch[i] = x[clamp(read<int32_t>(order_ + i), 0, width_ - 1)];
    return scratch;
  }

  // Takes one token's sums for a part's rows from `i` on, and writes their results.
  INLINE void finish(const Part& part, Index token, Index i, Vec y, Vec up) const {
    const Index count = part.rows - i;
    const Index at = (op_.places ? op_.places[token] : token) * op_.out_stride + part.output + i;
    const auto adjusted = [&](Vec sums, Index weight) __attribute__((always_inline)) {
      if (const Tensor* bias = op_.biases[weight]) sums += load(*bias, bias->broadcast(token, 0) + part.row + i, count);
      return sums * op_.scales[weight];
    };
    y = activate(op_.activation, adjusted(y, part.weight));
    if (op_.gated) y *= adjusted(up, 1);
    if (op_.gains) y *= load(*op_.gains, part.output + i, count);
    if (op_.residual) y += load(op_.residual + at, count);
    store(op_.out + at, y, count);
  }

  void multiply_block(const Weight& block, const Packed& tokens, float* scratch, Line* sums) const {
    const Index panels = ceil_div(tokens.count, kPanelLanes), slices = ceil_div(tokens.depth, kBlockDepth);
    const Index slice = round_up(ceil_div(tokens.depth, slices), kPackedColumns), rows = block.rows;
    // The next block is fetched a little at a time, between the tiles of this one.
    const Index fetch = ceil_div(rows * block.row_bytes, slices * panels * ceil_div(rows, kTileRows));
    Index fetched = 0;
    for (Index k = 0; k < tokens.depth; k += slice) {
      const Index depth = least(slice, tokens.depth - k);
      const bool in_place = tokens.pairs || block.dtype == Dtype::f32;
      for (Index row = 0; !in_place && row < rows; ++row) block.widen(row, k, depth, scratch + row * depth);
      const char* words = in_place ? block.row(0) + 4 * k : reinterpret_cast<const char*>(scratch);
      const Index stride = in_place ? block.row_bytes / 4 : depth;
      for (Index panel = 0; panel < panels; ++panel) {
        const Index vecs = ceil_div(tokens.count - panel * kPanelLanes, kLanes);
        for (Index row = 0; row < rows; row += kTileRows) {
          for (const Index end = fetched + fetch; fetched < end; fetched += 64) prefetch<2>(block.row(rows), fetched);
          multiply_panel({words + 4 * row * stride, least(kTileRows, rows - row), stride, 1},
                         tokens.panels + panel * tokens.depth + k, depth, vecs, tokens.pairs, k > 0,
                         sums + panel * kBlockRows + row);
        }
      }
    }
  }

  // Transposes the sums, which have a token in each lane, to vectors with an output in each lane.
  void finish_block(const Part& part, const Packed& tokens, const Line* sums, const Line* ups) const {
    for (Index vec = 0; vec * kLanes < tokens.count; ++vec) {
      for (Index i = 0; i < part.rows; i += kLanes) {
        const auto by_token = [&](const Line* lines, Vec(&square)[kLanes]) {
          lines += vec / kPanelVecs * kBlockRows;
          UNROLL for (int r = 0; r < kLanes; ++r)
            square[r] = lines[least(i + r, part.rows - 1)].vecs[vec % kPanelVecs];
          transpose(square);
        };
        Vec y[kLanes], up[kLanes];
        by_token(sums, y);
        if (op_.gated) by_token(ups, up);
        for (Index lane = 0; lane < least(kLanes, tokens.count - vec * kLanes); ++lane) {
          finish(part, tokens.first + vec * kLanes + lane, i, y[lane], op_.gated ? up[lane] : Vec{});
        }
      }
    }
  }

  const Projection& op_;
  const Weight& like_;
  const Index width_;
  const int32_t* const order_;
  const Index spare_;  // floats that `input` may use after its result
};

// Gives `Dots` the interface of `PackedDots`.
struct PlainDots : Dots {
  PlainDots(const Weight& like, Index vectors, bool may_round) : Dots(like.dtype, like.width, vectors, may_round) {}
  Index scratch_floats() const { return 0; }
  void multiply(const Weight& matrix, const float* arranged, float* out, Index out_stride, float*) const {
    Dots::multiply(matrix.row(0), matrix.rows, arranged, out, out_stride);
  }
};

}  // namespace

void Projection::run(Team& team) const {
  const Runner runner(*this);
  // Streaming FP4 rounds the inputs to 16-bit integers, which through two projections misses fp32's accuracy.
  if (tokens > kFewTokens || (weights[0].packing == Packing::fp4 && !coarse)) return runner.tile(team);
  if (weights[0].packing == Packing::plain) return runner.stream(PlainDots(weights[0], tokens, batched), team);
  if (is_grouped(weights[0].packing)) return runner.stream(GroupedDots(weights[0], tokens, coarse), team);
  runner.stream(PackedDots(weights[0], tokens, coarse), team);
}

}  // namespace fastdecode
