#include "packed_dots.h"

namespace fastdecode {
namespace {

constexpr int kStreams = 4;  // as in dots.cpp
constexpr int kVectorsAtOnce = kRegisters / 8;
constexpr Index kPrefetchBytes = 512;

template <Packing P>
struct Codes {
  static constexpr int kBits = code_bits(P), kPerWord = 32 / kBits, kColumns = kLanes * kPerWord;
  static constexpr int kGroupWords = group_columns(P) / kPerWord;

  static constexpr int kPerHalf = kPerWord / 2;

  // The k-th code of each half of each word.
  static INLINE Words halves(Words words, int k) {
    const Halves shifted = Halves(words) >> k * kBits;
    return Words(k == kPerHalf - 1 ? shifted : shifted & uint16_t((1 << kBits) - 1));
  }

  // Each lane's scale, for the words from `word` on.
  static INLINE Vec scales(const float* pairs, Index word) {
    pairs += 2 * (size_t(word) / kGroupWords);
    Vec spread = splat(pairs[0]);
    UNROLL for (int first = kGroupWords; first < kLanes; first += kGroupWords)
      spread = lane_numbers() >= first ? splat(pairs[2 * (first / kGroupWords)]) : spread;
    return spread;
  }
};

// Four rows, with each one's scales and offsets as floats.
struct Rows {
  const float* words[kStreams];
  const float* pairs;
  Index pair_floats;
};

template <Packing P, int Vectors, bool Whole>
INLINE void accumulate(const Rows& rows, Index word, Index left, const float* x, Index stride, const Table& table,
                       Vec (&totals)[Vectors * kStreams]) {
  using Code = Codes<P>;
  UNROLL for (int s = 0; s < kStreams; ++s) {
    prefetch(rows.words[s] + word, kPrefetchBytes);
    const Words words = Words(Whole ? load(rows.words[s] + word) : load(rows.words[s] + word, left));
    Ints integers[Vectors] = {};
    Vec floats[Vectors] = {};
    UNROLL for (int k = 0; k < (is_affine(P) ? Code::kPerHalf : Code::kPerWord); ++k) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec input = load(x + v * stride + k * kLanes);
        if constexpr (is_affine(P)) {
          integers[v] += multiply_halves(Code::halves(words, k), Words(input));
        } else {
          floats[v] += table[Ints(words >> 4 * (k ^ 1))] * input;
        }
      }
    }
    const Vec scale = Code::scales(rows.pairs + s * rows.pair_floats, word);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      if (is_affine(P)) floats[v] = to_floats(integers[v]) * load(x + v * stride + Code::kPerHalf * kLanes);
      totals[v * kStreams + s] += floats[v] * scale;
      keep_order(totals[v * kStreams + s]);
    }
  }
}

template <Packing P, int Vectors>
INLINE void dot_rows(const Rows& rows, Index words, const float* x, Index stride, const Table& table, float* sums) {
  constexpr int kTotals = Vectors * kStreams;
  Vec totals[kTotals] = {};
  const float* group_sums = x + stride - rows.pair_floats;
  for (Index i = 0; is_affine(P) && i < rows.pair_floats; i += kLanes) {
    UNROLL for (int t = 0; t < kTotals; ++t)
      totals[t] += load(rows.pairs + t % kStreams * rows.pair_floats + i) * load(group_sums + t / kStreams * stride + i);
  }
  Index word = 0;
  for (; word + kLanes <= words; word += kLanes, x += Codes<P>::kColumns)
    accumulate<P, Vectors, true>(rows, word, kLanes, x, stride, table, totals);
  if (kLanes > 8 && word < words) accumulate<P, Vectors, false>(rows, word, words - word, x, stride, table, totals);
  sum_all<kTotals>(totals, sums);
}

template <Packing P>
INLINE void read_pairs(const Weight& matrix, Index row, Index groups, Index floats, float* to) {
  if constexpr (is_affine(P)) {
    const Float16* from = matrix.pairs(row);
    prefetch(from, 256);
    // What a whole vector reads past the row's end belongs to a later row, and is multiplied by zero.
    if ((matrix.rows - row) * 2 * groups >= floats) {
      for (Index i = 0; i < floats; i += kLanes) store(to + i, load(from + i));
    } else {
      for (Index i = 0; i < floats; i += kLanes) store(to + i, load(from + least(i, 2 * groups), 2 * groups - i));
    }
  } else {
    for (Index group = 0; group < floats / 2; ++group)
      to[2 * group] = group < groups ? matrix.block_scale(row, group * group_columns(P)) : 0.0f;
  }
}

template <Packing P>
void multiply_as(const Weight& matrix, const float* x, Index vectors, Index stride, Index pair_floats, float* out,
                 Index out_stride, float* scratch) {
  const Index length = ceil_div(matrix.rows, kStreams), groups = matrix.groups();
  const Index words = groups * Codes<P>::kGroupWords;
  const Table table(is_affine(P) ? nullptr : matrix.table());
  for (Index i = 0; i < length; ++i) {
    Index index[kStreams];
    Rows rows{{}, scratch, pair_floats};
    UNROLL for (int s = 0; s < kStreams; ++s) {
      index[s] = least(i + s * length, matrix.rows - 1);
      rows.words[s] = reinterpret_cast<const float*>(matrix.row(index[s]));
      read_pairs<P>(matrix, index[s], groups, pair_floats, scratch + s * pair_floats);
    }
    for (Index first = 0; first < vectors; first += kVectorsAtOnce) {
      with_constant<kVectorsAtOnce>(vectors - first, [&](auto n) __attribute__((always_inline)) {
        constexpr int kVectors = decltype(n)::value;
        float sums[kVectorsAtOnce * kStreams + kLanes];
        dot_rows<P, kVectors>(rows, words, x + first * stride, stride, table, sums);
        UNROLL for (int t = 0; t < kVectors * kStreams; ++t)
          out[(first + t / kStreams) * out_stride + index[t % kStreams]] = sums[t];
      });
    }
  }
}

// Lane i of vectors[k] becomes element i·Count + k of what they held.
template <int Count>
INLINE void deal(Vec (&vectors)[Count]) {
  UNROLL for (int round = 1; round < Count; round *= 2) {
    Vec next[Count];
    UNROLL for (int i = 0; i < Count / 2; ++i) {
      next[i] = evens(vectors[2 * i], vectors[2 * i + 1]);
      next[i + Count / 2] = odds(vectors[2 * i], vectors[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < Count; ++i)
      vectors[i] = next[i];
  }
}

template <Packing P>
void arrange_as(const float* from, Index width, Index columns, Index pair_floats, float* to) {
  using Code = Codes<P>;
  const auto at = [&](Index column) { return load(from + least(column, width), width - column); };
  // A group's offset multiplies the sum of its inputs, and its scale gets a zero.
  float* group_sums = to + columns;
  std::memset(group_sums, 0, pair_floats * sizeof(float));
  for (Index first = 0; first < columns; first += Code::kColumns, to += Code::kColumns) {
    Vec vectors[Code::kPerWord], peak = splat(1e-30f), total{};
    UNROLL for (int k = 0; k < Code::kPerWord; ++k)
      vectors[k] = at(first + k * kLanes);
    deal(vectors);
    if constexpr (!is_affine(P)) {
      std::memcpy(to, vectors, sizeof vectors);
      continue;
    }
    for (const Vec vector : vectors) peak = larger(larger(vector, -vector), peak);
    const Vec unit = peak * (1.0f / 32767), inverse = 32767.0f / peak;
    UNROLL for (int k = 0; k < Code::kPerWord; ++k) {
      vectors[k] = vectors[k] * inverse + 12582912.0f;  // adding 1.5·2^23 leaves the rounded integer in the low bits
      total += vectors[k] - 12582912.0f;
    }
    UNROLL for (int k = 0; k < Code::kPerHalf; ++k)
      store(to + k * kLanes, Vec((Words(vectors[k]) & 0xffff) | Words(vectors[k + Code::kPerHalf]) << 16));
    store(to + Code::kPerHalf * kLanes, unit);
    total *= unit;
    UNROLL for (int lane = 0; lane < kLanes; ++lane)
      group_sums[2 * ((first + lane * Code::kPerWord) / group_columns(P)) + 1] += total[lane];
  }
}

}  // namespace

PackedDots::PackedDots(const Weight& like, Index vectors)
    : packing_(like.packing),
      width_(like.width),
      vectors_(vectors),
      columns_(round_up(width_, most(kPackedColumns, kLanes * 32 / code_bits(packing_)))),
      pair_floats_(round_up(2 * columns_ / group_columns(packing_), kLanes)) {}

void PackedDots::arrange(const float* from, float* to) const {
  with_packing(packing_, [&](auto kind) { arrange_as<kind>(from, width_, columns_, pair_floats_, to); });
}

void PackedDots::multiply(const Weight& matrix, const float* arranged, float* out, Index out_stride,
                          float* scratch) const {
  with_packing(packing_, [&](auto kind) {
    multiply_as<kind>(matrix, arranged, vectors_, stride(), pair_floats_, out, out_stride, scratch);
  });
}

}  // namespace fastdecode
