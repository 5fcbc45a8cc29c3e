// Adjacent elements of the matrix belong to adjacent outputs, so here a lane is an output and the inputs are broadcast.
#include "inputs_major.h"

#include "projection.h"
#include "tiles.h"

namespace fastdecode {
namespace {

constexpr int kStreams = 4;  // ranges of rows that are read side by side, as in dots.cpp
constexpr int kTokensAtOnce = kRegisters / 4;
constexpr Index kStep = 2 * kLanes;
constexpr Index kPrefetchBytes = 1536;

// A block of the matrix is copied into panels. It shares the L2 cache with the next block, and with its tokens' sums.
constexpr Index kBlockOutputs = 512, kBlockPanels = kBlockOutputs / kPanelLanes;
constexpr Index kBlockLines = kHasAmx ? 128 : 64;
constexpr Index kPanelStride = kBlockLines + 1;  // padded, to spread over cache sets
constexpr Index kBlockTokens = kHasAmx ? AmxTiles::kRows : 32 * kTileRows;

const float* input_of(const InputsMajor& op, Index token) { return op.x + op.places[token] / op.copies * op.inputs; }
float* output_of(const InputsMajor& op, Index token) { return op.out + op.places[token] * op.out_stride; }

// Adds kStep columns of each stream's row, times its input, to each token's sums. Those of bf16 are the even columns'
// and then the odd ones', since either kind converts to fp32 in one instruction.
template <class T, int Tokens>
INLINE void add_step(const T* const (&rows)[kStreams], Index column, const float* inputs, float* sums, Index room) {
  Vec totals[Tokens][2];
  UNROLL for (int t = 0; t < Tokens; ++t) {
    totals[t][0] = load(sums + t * room);
    totals[t][1] = load(sums + t * room + kLanes);
  }
  UNROLL for (int s = 0; s < kStreams; ++s) {
    const T* from = rows[s] + column;
    const Vec low = std::is_same_v<T, BFloat16> ? low_of_pairs(read<Vec>(from)) : load(from);
    const Vec high = std::is_same_v<T, BFloat16> ? high_of_pairs(read<Vec>(from)) : load(from + kLanes);
    UNROLL for (int t = 0; t < Tokens; ++t) {
      totals[t][0] += low * inputs[t * kStreams + s];
      totals[t][1] += high * inputs[t * kStreams + s];
      keep_order(totals[t][0]);
      keep_order(totals[t][1]);
    }
  }
  UNROLL for (int t = 0; t < Tokens; ++t) {
    store(sums + t * room, totals[t][0]);
    store(sums + t * room + kLanes, totals[t][1]);
  }
}

// `add_step` along the whole rows, while it prefetches `lead` elements ahead, on into the rows that follow.
template <class T, int Tokens>
void add_rows(const InputsMajor& op, const T* const* starts, Index lead, const float* inputs, float* sums, Index room) {
  constexpr Index kItem = sizeof(T);
  const Index outputs = op.outputs, gap = op.stride - outputs;
  const T* rows[kStreams];
  UNROLL for (int s = 0; s < kStreams; ++s)
    rows[s] = starts[s];
  Index column = 0;
  for (; column + kStep <= outputs; column += kStep) {
    const Index ahead = (column + lead + (column + lead < outputs ? 0 : gap)) * kItem;
    if (column * kItem % 64 == 0) {
      UNROLL for (int s = 0; s < kStreams; ++s) {
        for (Index line = 0; line < kStep * kItem; line += 64) prefetch(rows[s], ahead + line);
      }
    }
    add_step<T, Tokens>(rows, column, inputs, sums + column, room);
  }
  if (column == outputs) return;
  T padded[kStreams][kStep] = {};
  const T* tails[kStreams];
  for (int s = 0; s < kStreams; ++s) {
    std::memcpy(padded[s], starts[s] + column, (outputs - column) * kItem);
    tails[s] = padded[s];
  }
  add_step<T, Tokens>(tails, 0, inputs, sums + column, room);
}

// Few tokens. The matrix is read once, in the order of its memory, while the sums stay in the cache.
template <class T>
void stream(const InputsMajor& op, Team& team) {
  const Index tokens = op.tokens, outputs = op.outputs, room = round_up(outputs, kStep) + kLanes;
  float* sums = team.local<float>(tokens * room);
  T* zeros = team.local<T>(outputs);  // stands in for the rows past the last
  if (!op.places) return;
  std::memset(sums, 0, tokens * room * sizeof(float));
  std::memset(zeros, 0, outputs * sizeof(T));
  const Index length = ceil_div(op.inputs, kStreams), near = least(kPrefetchBytes / Index(sizeof(T)), outputs);
  for (Index i = 0; i < length; ++i) {
    const T* rows[kStreams];
    float inputs[kFewTokens * kStreams];
    for (Index s = 0, row = i; s < kStreams; ++s, row += length)
      rows[s] = row < op.inputs ? reinterpret_cast<const T*>(op.matrix) + row * op.stride : zeros;
    for (Index token = 0; token < tokens; ++token) {
      const float* x = input_of(op, token);
      for (Index s = 0, row = i; s < kStreams; ++s, row += length)
        inputs[token * kStreams + s] = row < op.inputs ? x[row] : 0.0f;
    }
    for (Index first = 0; first < tokens; first += kTokensAtOnce) {
      // After the first group of tokens these rows are in the cache, so later groups prefetch the next rows.
      with_constant<kTokensAtOnce>(tokens - first, [&](auto count) {
        add_rows<T, count>(op, rows, first ? outputs : near, inputs + first * kStreams, sums + first * room, room);
      });
    }
  }
  for (Index token = 0; token < tokens; ++token) {
    const float* from = sums + token * room;
    float* to = output_of(op, token);
    for (Index i = 0; i < outputs; ++i)
      to[i] = from[std::is_same_v<T, BFloat16> ? i - i % kStep + i % 2 * kLanes + i % kStep / 2 : i];
  }
}

// Some rows and columns of the matrix.
template <class T>
struct Block {
  Block(const InputsMajor& op, Index row, Index most_rows, Index column)
      : first(reinterpret_cast<const T*>(op.matrix) + row * op.stride + column),
        rows(least(most_rows, op.inputs - row)),
        columns(least(kBlockOutputs, op.outputs - column)),
        stride(op.stride) {}

  const T* first;
  Index rows, columns, stride;
};

// Fetches a block into the cache, a share at each of `calls` calls.
template <class T>
class BlockFetcher {
 public:
  BlockFetcher(const Block<T>& block, Index calls)
      : block_(block),
        bytes_(block.columns * sizeof(T) + 63),  // a row may begin anywhere in a cache line
        share_(ceil_div(block.rows * ceil_div(bytes_, 64), calls)) {}

  INLINE void operator()() {
    for (Index i = 0; i < share_ && row_ < block_.rows; ++i) {
      prefetch<2>(block_.first, row_ * block_.stride * Index(sizeof(T)) + at_);
      if ((at_ += 64) >= bytes_) at_ = 0, ++row_;
    }
  }

 private:
  Block<T> block_;
  Index bytes_, share_, row_ = 0, at_ = 0;
};

// Writes a block as panels of `lines` lines each, with zeros past its edges. With Pairs, a line holds two rows.
template <class T, bool Pairs>
void pack_block(const Block<T>& block, Index lines, Line* panels) {
  for (Index line = 0; line < lines; ++line) {
    const Index row = Pairs ? 2 * line : line;
    const T* from = block.first + row * block.stride;
    const Index count = row < block.rows ? block.columns : 0, next_count = row + 1 < block.rows ? block.columns : 0;
    Line* to = panels + line;
    for (Index first = 0; first < block.columns; first += kPanelLanes, to += kPanelStride) {
      const auto write = [&](Index left, Index next_left) __attribute__((always_inline)) {
        UNROLL for (int v = 0; v < kPanelVecs; ++v) {
          const Index i = v * kLanes;
          Vec words = load(from + first + i, left - i);
          if (Pairs) words = Vec(Words(words) >> 16 | Words(load(from + block.stride + first + i, next_left - i)));
          to->vecs[v] = words;
        }
      };
      if (first + kPanelLanes <= (Pairs ? next_count : count)) {
        write(kPanelLanes, kPanelLanes);
      } else {
        write(count - first, next_count - first);
      }
    }
  }
}

// Copies some tokens' inputs into rows of `room` words, which end in zeros.
template <bool Pairs>
void gather_tokens(const InputsMajor& op, Index first, Index tokens, Index room, float* to) {
  for (Index token = 0; token < tokens; ++token, to += room) {
    const float* x = input_of(op, first + token);
    const auto at = [&](Index i) { return load(x + least(i, op.inputs), op.inputs - i); };
    for (Index k = 0; k < room; k += kLanes) store(to + k, Pairs ? to_pairs(at(2 * k), at(2 * k + kLanes)) : at(k));
  }
}

// Many tokens. The roles in panel.h are exchanged: the matrix goes into the panels, and the tokens are their rows.
template <class T, bool Pairs>
void tile(const InputsMajor& op, Team& team) {
  constexpr bool kAmx = kHasAmx && Pairs;
  constexpr Index kRows = Pairs ? 2 * kBlockLines : kBlockLines, kSums = kBlockTokens + kTileRows;
  const Index words = Pairs ? ceil_div(op.inputs, 2) : op.inputs;
  const Index room = round_up(words, kLanes) | kLanes;  // an odd number of vectors, to spread over cache sets
  float* gathered = team.local<float>(least(op.tokens, kBlockTokens) * room);
  Line* panels = team.local<Line>(kBlockPanels * kPanelStride);
  Line* sums = team.local<Line>(kBlockPanels * kSums);
  [[maybe_unused]] Line* products = team.local<Line>(kAmx ? AmxTiles::kRows : 0);
  [[maybe_unused]] float* scratch = team.local<float>(kAmx ? AmxTiles::kScratchFloats : 0);
  if (!op.places) return;

  // Adds the products of one panel and the tokens' words from `k` on to `totals`.
  const auto multiply = [&](const Line* panel, Index k, Index lines, Index tokens, Line* totals, auto& fetch) {
    if constexpr (kAmx) {
      const Tensor rows{reinterpret_cast<char*>(gathered + k), Dtype::bf16, {tokens}, {2 * room}};
      const Weight some(&rows, Packing::plain, 2 * lines);
      AmxTiles(some).multiply(some, {panel, kPanelLanes}, scratch, products);
      for (Index token = 0; token < tokens; ++token) {
        if (token % kTileRows == 0) fetch();
        UNROLL for (int v = 0; v < kPanelVecs; ++v)
          totals[token].vecs[v] = products[token].vecs[v] + (k ? totals[token].vecs[v] : Vec{});
      }
    } else {
      for (Index token = 0; token < tokens; token += kTileRows) {
        fetch();
        const Matrix some{gathered + token * room + k, least(kTileRows, tokens - token), room, 1};
        multiply_panel(some, panel, lines, kPanelVecs, Pairs, k > 0, totals + token);
      }
    }
  };

  const Index share = ceil_div(op.tokens, ceil_div(op.tokens, kBlockTokens));
  for (Index first = 0; first < op.tokens; first += share) {
    const Index tokens = least(share, op.tokens - first);
    gather_tokens<Pairs>(op, first, tokens, room, gathered);
    for (Index column = 0; column < op.outputs; column += kBlockOutputs) {
      const Index columns = least(kBlockOutputs, op.outputs - column), count = ceil_div(columns, kPanelLanes);
      for (Index row = 0, k = 0; k < words; row += kRows, k += kBlockLines) {
        const Index lines = round_up(least(kBlockLines, words - k), kAmx ? kLanes : 1);
        pack_block<T, Pairs>({op, row, kRows, column}, lines, panels);
        const bool last = row + kRows >= op.inputs;
        const Block<T> next(op, last ? 0 : row + kRows, kRows, last ? column + columns : column);
        BlockFetcher<T> fetch(next, count * ceil_div(tokens, kTileRows));
        for (Index panel = 0; panel < count; ++panel)
          multiply(panels + panel * kPanelStride, k, lines, tokens, sums + panel * kSums, fetch);
      }
      for (Index token = 0; token < tokens; ++token) {
        float* to = output_of(op, first + token) + column;
        for (Index i = 0; i < columns; i += kLanes)
          store(to + i, sums[i / kPanelLanes * kSums + token].vecs[i % kPanelLanes / kLanes], columns - i);
      }
    }
  }
}

}  // namespace

void InputsMajor::run(Team& team) const {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    constexpr bool kPairs = (kHasPairs || kHasAmx) && std::is_same_v<T, BFloat16>;
    (tokens > kFewTokens ? tile<T, kPairs> : stream<T>)(*this, team);
  });
}

}  // namespace fastdecode
