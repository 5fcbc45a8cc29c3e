// fastdecode/ops/linear.py. A task is a range of outputs for all tokens, so each weight is read from memory once.
#include "dots.h"
#include "functions.h"
#include "norm.h"
#include "panel.h"
#include "team.h"

namespace fastdecode {
namespace {

constexpr Index kFewTokens = 12;       // up to here, the time is that of reading the weights
constexpr Index kTaskBytes = 1 << 20;  // shorter streams lose time starting up, longer ones balance badly
constexpr Index kTokensAtOnce = 512;   // bounds the packed activations
constexpr Index kBlockRows = 48;       // a multiple of kTileRows and of kLanes
constexpr Index kBlockDepth = 512;     // words; a block of weights and a slice of a panel share the L2 cache

class Linear {
 public:
  explicit Linear(const Call& call)
      : out_(call.tensors[0]),
        x_(call.tensors[1]),
        residual_(call.tensors[4]),
        weights_(&call.tensors[5]),
        biases_(&call.tensors[8]),
        norm_{call.tensors[2], call.tensors[3], float(call.scalars[0]), Index(call.scalars[1]), call.scalars[2] != 0},
        activation_(Activation(int(call.scalars[3]))),
        gated_(call.scalars[4] != 0),
        dtype_(weights_[0].dtype),
        tokens_(x_.size[0] * x_.size[1]),
        width_(x_.size[2]),
        outputs_(out_.size[2]),
        row_bytes_(width_ * (dtype_ == Dtype::f32 ? 4 : 2)) {}

  void run(Team& team) const { tokens_ <= kFewTokens ? stream(team) : tile(team); }

 private:
  // Some rows of one weight, and where their results go.
  struct Part {
    Index weight, row, rows, output;
  };

  // Calls `body` on the parts, of at most `limit` rows, that make up the outputs from `first` to `end`.
  template <class Body>
  void each_part(Index first, Index end, Index limit, Body&& body) const {
    for (Index weight = 0, start = 0; start < end; start += weights_[weight++].size[0]) {
      const Index stop = least(end, start + weights_[weight].size[0]);
      for (Index at = most(first, start); at < stop; at += limit)
        body(Part{weight, at - start, least(limit, stop - at), at});
    }
  }

  const char* rows_of(Index weight, Index row) const { return weights_[weight].data + row * row_bytes_; }

  // The normalised input of a token, in `scratch` if it differs from x.
  const float* input(Index token, float* scratch) const {
    const float* x = x_.at<float>() + token * width_;
    if (!norm_.weight) return x;
    norm_.apply(x, scratch, width_);
    return scratch;
  }

  // Takes one token's sums for a part's rows from `i` on, and writes their results.
  INLINE void finish(const Part& part, Index token, Index i, Vec y, Vec up) const {
    const Index count = part.rows - i, at = token * outputs_ + part.output + i;
    if (biases_[0]) y += load(biases_[part.weight], part.row + i, count);
    y = activate(activation_, y);
    if (gated_) y *= biases_[0] ? up + load(biases_[1], part.row + i, count) : up;
    if (residual_) y += load(residual_.at<float>() + at, count);
    store(out_.at<float>() + at, y, count);
  }

  // Few tokens. Each thread normalises them for itself, which is quicker than waiting for another to.
  void stream(Team& team) const {
    const Dots dots(dtype_, width_, tokens_);
    const Index rounds = ceil_div(outputs_ * row_bytes_, team.threads() * kTaskBytes);
    const Index share = round_up(ceil_div(outputs_, team.threads() * rounds), kLanes);
    float* scratch = team.local<float>(width_);
    float* arranged = team.local<float>(tokens_ * dots.stride());
    float* sums = team.local<float>(tokens_ * share);
    float* ups = gated_ ? team.local<float>(tokens_ * share) : sums;
    bool ready = false;
    team.run(ceil_div(outputs_, share), [&](Index task) {
      for (Index token = 0; !ready && token < tokens_; ++token) {
        dots.arrange(input(token, scratch), arranged + token * dots.stride());
      }
      ready = true;
      each_part(task * share, least(outputs_, (task + 1) * share), share, [&](const Part& part) {
        dots.multiply(rows_of(part.weight, part.row), part.rows, arranged, sums, share);
        if (gated_) dots.multiply(rows_of(1, part.row), part.rows, arranged, ups, share);
        for (Index token = 0; token < tokens_; ++token) {
          for (Index i = 0; i < part.rows; i += kLanes) {
            const Index at = token * share + i;
            finish(part, token, i, load(sums + at, part.rows - i), load(ups + at, part.rows - i));
          }
        }
      });
    });
  }

  // Up to kTokensAtOnce tokens, packed into panels.
  struct Packed {
    Line* panels;
    Index first, count, depth;
    bool pairs;
  };

  // Many tokens: pack them once, then multiply a block of weights at a time.
  void tile(Team& team) const {
    const bool pairs = kHasPairs && dtype_ == Dtype::bf16 && width_ % 2 == 0;
    const Index depth = pairs ? width_ / 2 : width_;
    const Index panels = ceil_div(least(tokens_, kTokensAtOnce), kPanelLanes);
    const Index share = kBlockRows * ceil_div(outputs_, kBlockRows * team.threads() * 8);
    Line* packed = team.shared<Line>(panels * depth);
    float* scratch = team.local<float>(most(kLanes * width_, kBlockRows * kBlockDepth));
    Line* sums = team.local<Line>(panels * kBlockRows);
    Line* ups = gated_ ? team.local<Line>(panels * kBlockRows) : sums;
    for (Index first = 0; first < tokens_; first += kTokensAtOnce) {
      const Packed tokens{packed, first, least(kTokensAtOnce, tokens_ - first), depth, pairs};
      team.run(ceil_div(tokens.count, kLanes), [&](Index vec) {
        const Index start = first + vec * kLanes, count = least(kLanes, tokens_ - start);
        const float* inputs = input(start, scratch);
        for (Index lane = 1; lane < count; ++lane) input(start + lane, scratch + lane * width_);
        pack_panel(inputs, count, width_, pairs, packed + vec / kPanelVecs * depth, vec % kPanelVecs);
      });
      team.run(ceil_div(outputs_, share), [&](Index task) {
        each_part(task * share, least(outputs_, (task + 1) * share), kBlockRows, [&](const Part& part) {
          multiply_block(rows_of(part.weight, part.row), part.rows, tokens, scratch, sums);
          if (gated_) multiply_block(rows_of(1, part.row), part.rows, tokens, scratch, ups);
          finish_block(part, tokens, sums, ups);
        });
      });
    }
  }

  void multiply_block(const char* block, Index rows, const Packed& tokens, float* scratch, Line* sums) const {
    const Index panels = ceil_div(tokens.count, kPanelLanes), slices = ceil_div(tokens.depth, kBlockDepth);
    const Index slice = ceil_div(tokens.depth, slices), word_bytes = row_bytes_ / tokens.depth;
    // The next block is fetched a little at a time, between the tiles of this one.
    const Index fetch = ceil_div(rows * row_bytes_, slices * panels * ceil_div(rows, kTileRows));
    Index fetched = rows * row_bytes_;
    for (Index k = 0; k < tokens.depth; k += slice) {
      const Index depth = least(slice, tokens.depth - k);
      const Matrix matrix = as_words(dtype_, block + k * word_bytes, rows, width_, depth, tokens.pairs, scratch);
      for (Index panel = 0; panel < panels; ++panel) {
        const Index vecs = ceil_div(tokens.count - panel * kPanelLanes, kLanes);
        for (Index row = 0; row < rows; row += kTileRows) {
          for (const Index end = fetched + fetch; fetched < end; fetched += 64) prefetch<2>(block, fetched);
          const char* words = static_cast<const char*>(matrix.words) + row * matrix.row_stride * 4;
          multiply_panel({words, least(kTileRows, rows - row), matrix.row_stride, 1},
                         tokens.panels + panel * tokens.depth + k, depth, vecs, tokens.pairs, k > 0,
                         sums + panel * kBlockRows + row);
        }
      }
    }
  }

  // The sums have tokens across their lanes, and the result has outputs.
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
        if (gated_) by_token(ups, up);
        for (Index lane = 0; lane < least(kLanes, tokens.count - vec * kLanes); ++lane) {
          finish(part, tokens.first + vec * kLanes + lane, i, y[lane], gated_ ? up[lane] : Vec{});
        }
      }
    }
  }

  const Tensor &out_, &x_, &residual_, *weights_, *biases_;
  Norm norm_;
  Activation activation_;
  bool gated_;
  Dtype dtype_;
  Index tokens_, width_, outputs_, row_bytes_;
};

}  // namespace

void linear(const Call& call, Team& team) { Linear(call).run(team); }

}  // namespace fastdecode
