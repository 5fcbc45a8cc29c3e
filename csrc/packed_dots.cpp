#include "packed_dots.h"

#include "arrange.h"
#include "products.h"

namespace fastdecode {
namespace {

constexpr int kStreams = 4;  // as in dots.cpp
constexpr int kVectorsAtOnce = 2;
constexpr Index kPrefetchBytes = 1536;

template <Packing P>
struct Codes {
  static constexpr int kBits = code_bits(P), kPerWord = 32 / kBits, kPerHalf = kPerWord / 2;
  static constexpr int kGroupWords = group_columns(P) / kPerWord;
  // A step takes this many vectors of words, so that it never ends inside a group.
  static constexpr int kSpan = kGroupWords > kLanes ? kGroupWords / kLanes : 1;
  static constexpr int kWords = kSpan * kLanes, kColumns = kWords * kPerWord;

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
      spread = from_lane_on(first, spread, splat(pairs[2 * (first / kGroupWords)]));
    return spread;
  }
};

// Four rows, with each one's scales and offsets as floats.
struct Rows {
  const float* words[kStreams];
  const float* pairs;
  Index pair_floats;
};

template <Packing P, bool Coarse>
auto zero_sum() {
  if constexpr (Coarse)
    return ByteSums{};
  else if constexpr (is_affine(P))
    return Ints{};
  else
    return Vec{};
}

// The rows' instructions are interleaved: one row's dependency chain can fill a CPU's out-of-order window.
template <Packing P, bool Coarse, int Vectors, bool Whole>
INLINE void accumulate(const Rows& rows, Index word, Index left, const float* x, Index stride, const Table& table,
                       Vec (&totals)[Vectors * kStreams]) {
  using Code = Codes<P>;
  constexpr int kInputs = Coarse ? 2 : is_affine(P) ? Code::kPerHalf : Code::kPerWord;
  constexpr int kAtOnce = kStreams / (Vectors > 1 ? 2 : 1);
  using Sum = decltype(zero_sum<P, Coarse>());
  UNROLL for (int first = 0; first < kStreams; first += kAtOnce) {
    Sum sums[Vectors][kAtOnce] = {};
    UNROLL for (int part = 0; part < Code::kSpan; ++part) {
      Words words[kAtOnce];
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        const float* from = rows.words[first + s] + word + part * kLanes;
        if (part == 0) prefetch(from, kPrefetchBytes);
        words[s] = Words(Whole ? load(from) : load(from, left));
        keep_order(words[s]);
      }
      UNROLL for (int k = 0; k < kInputs; ++k) {
        UNROLL for (int t = 0; t < Vectors * kAtOnce; ++t) {
          const int v = t % Vectors, s = t / Vectors;
          const Vec input = load(x + v * stride + (part * kInputs + k) * kLanes);
          Sum& sum = sums[v][s];
          if constexpr (Coarse) {
            sum = add_products(sum, Bytes(Halves(words[s]) >> 4 * k & 0x0f0f), Bytes(input));
          } else if constexpr (is_affine(P)) {
            sum = add_products(sum, Code::halves(words[s], k), Words(input));
          } else {
            sum += table[Ints(words[s] >> 4 * (k ^ 1))] * input;
          }
          keep_order(sum);
        }
      }
    }
    UNROLL for (int t = 0; t < Vectors * kAtOnce; ++t) {
      const int v = t % Vectors, s = t / Vectors;
      const Vec scale = Code::scales(rows.pairs + (first + s) * rows.pair_floats, word);
      Vec& total = totals[v * kStreams + first + s];
      if constexpr (is_affine(P)) {
        total += to_floats(sums[v][s]) * (scale * load(x + v * stride + Code::kSpan * kInputs * kLanes));
      } else {
        total += sums[v][s] * scale;
      }
      keep_order(total);
    }
  }
}

template <Packing P, bool Coarse, int Vectors>
INLINE void dot_rows(const Rows& rows, Index words, const float* x, Index columns, Index stride, const Table& table,
                     float* sums) {
  constexpr int kTotals = Vectors * kStreams;
  Vec totals[kTotals] = {};
  const float* group_sums = x + columns;
  for (Index i = 0; is_affine(P) && i < rows.pair_floats; i += kLanes) {
    UNROLL for (int t = 0; t < kTotals; ++t)
      totals[t] +=
          load(rows.pairs + t % kStreams * rows.pair_floats + i) * load(group_sums + t / kStreams * stride + i);
  }
  Index word = 0;
  for (; word + Codes<P>::kWords <= words; word += Codes<P>::kWords, x += Codes<P>::kColumns)
    accumulate<P, Coarse, Vectors, true>(rows, word, kLanes, x, stride, table, totals);
  if (kLanes > 8 && word < words)
    accumulate<P, Coarse, Vectors, false>(rows, word, words - word, x, stride, table, totals);
  sum_all<kTotals>(totals, sums);
  if constexpr (is_affine(P)) {
    const float* scales[kStreams];
    UNROLL for (int s = 0; s < kStreams; ++s)
      scales[s] = rows.pairs + s * rows.pair_floats;
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const auto* outliers = reinterpret_cast<const Outliers*>(group_sums + v * stride + rows.pair_floats);
      outliers->add(rows.words, scales, sums + v * kStreams);
    }
  }
}

// Widens the scales and offsets of four rows into `to`.
template <Packing P>
INLINE void read_pairs(const Weight& matrix, const Float16* pairs, const Index (&index)[kStreams], Index groups,
                       Index floats, float* to) {
  if constexpr (!is_affine(P)) {
    for (int s = 0; s < kStreams; ++s) {
      for (Index group = 0; group < floats / 2; ++group)
        to[s * floats + 2 * group] = group < groups ? matrix.block_scale(index[s], group * group_columns(P)) : 0.0f;
    }
  } else if ((matrix.rows - index[kStreams - 1]) * 2 * groups >= floats) {
    // What a vector load reads past a row's end belongs to a later row, and is multiplied by zero.
    UNROLL for (int s = 0; s < kStreams; ++s)
      prefetch(pairs + index[s] * 2 * groups, 256);
    for (Index i = 0; i < floats; i += kLanes) {
      UNROLL for (int s = 0; s < kStreams; ++s)
        store(to + s * floats + i, load(pairs + index[s] * 2 * groups + i));
    }
  } else {
    for (int s = 0; s < kStreams; ++s) {
      for (Index i = 0; i < floats; i += kLanes)
        store(to + s * floats + i, load(pairs + index[s] * 2 * groups + least(i, 2 * groups), 2 * groups - i));
    }
  }
}

template <Packing P, bool Coarse>
void multiply_as(const Weight& matrix, const float* x, Index vectors, Index columns, Index stride, Index pair_floats,
                 float* out, Index out_stride, float* scratch) {
  const Index count = matrix.rows, length = ceil_div(count, kStreams), groups = matrix.groups();
  const Index words = groups * Codes<P>::kGroupWords;
  const float* codes = reinterpret_cast<const float*>(matrix.row(0));
  const Float16* pairs = is_affine(P) ? matrix.pairs(0) : nullptr;
  const Table table(is_affine(P) ? nullptr : matrix.table());
  for (Index i = 0; i < length; ++i) {
    Index index[kStreams];
    Rows rows{{}, scratch, pair_floats};
    UNROLL for (int s = 0; s < kStreams; ++s) {
      index[s] = least(i + s * length, count - 1);
      rows.words[s] = codes + index[s] * words;
    }
    read_pairs<P>(matrix, pairs, index, groups, pair_floats, scratch);
    for (Index first = 0; first < vectors; first += kVectorsAtOnce) {
      with_constant<kVectorsAtOnce>(vectors - first, [&](auto n) __attribute__((always_inline)) {
        constexpr int kVectors = decltype(n)::value;
        float sums[kVectorsAtOnce * kStreams + kLanes];
        dot_rows<P, Coarse, kVectors>(rows, words, x + first * stride, columns, stride, table, sums);
        UNROLL for (int t = 0; t < kVectors * kStreams; ++t)
          out[(first + t / kStreams) * out_stride + index[t % kStreams]] = sums[t];
      });
    }
  }
}

template <Packing P, bool Coarse>
void arrange_as(const float* from, Index width, Index columns, Index pair_floats, float ratio, float* to) {
  using Code = Codes<P>;
  // These are multiplied by each group's (scale, offset), so each group gets (0, the sum of its inputs).
  float* group_sums = to + columns;
  std::memset(group_sums, 0, pair_floats * sizeof(float));
  Vec limit{};
  if constexpr (is_affine(P)) {
    Outliers& outliers = *reinterpret_cast<Outliers*>(group_sums + pair_floats);
    const auto scale_of = [](Index column) { return 2 * (column / group_columns(P)); };
    limit = splat(outliers.find<Code::kBits>(from, width, ratio, kIntegerCodes<Code::kBits>, scale_of));
    for (const auto& outlier : outliers) group_sums[outlier.scale + 1] += outlier.value;
  }
  for (Index first = 0; first < columns; first += Code::kColumns, to += Code::kColumns) {
    Vec vectors[Code::kSpan][Code::kPerWord];
    UNROLL for (int part = 0; part < Code::kSpan; ++part)
      deal(from, first + part * Code::kPerWord * kLanes, width, vectors[part]);
    if constexpr (!is_affine(P)) {
      std::memcpy(to, vectors, sizeof vectors);
      continue;
    }
    constexpr int kBits = Coarse ? 8 : 16, kInputs = Code::kPerWord * kBits / 32;
    drop_outliers(vectors, limit);
    const auto [unit, total] = store_rounded<kBits>(vectors, to);
    store(to + Code::kSpan * kInputs * kLanes, unit);
    UNROLL for (int lane = 0; lane < kLanes; ++lane)
      group_sums[2 * ((first + lane * Code::kPerWord) / group_columns(P)) + 1] += total[lane];
  }
}

}  // namespace

PackedDots::PackedDots(const Weight& like, Index vectors, bool coarse)
    : packing_(like.packing),
      coarse_(coarse && is_affine(packing_) && code_bits(packing_) == 4),
      ratio_(outlier_ratio(coarse_ ? 8 : 16, 32 / code_bits(packing_), coarse)),
      width_(like.width),
      vectors_(vectors),
      columns_(round_up(width_, most(kPackedColumns, kLanes * 32 / code_bits(packing_)))),
      pair_floats_(round_up(2 * columns_ / group_columns(packing_), kLanes)) {}

template <class Body>
void PackedDots::with_form(Body&& body) const {
  with_packing(packing_, [&](auto kind) {
    if constexpr (is_affine(kind) && code_bits(kind) == 4) {
      if (coarse_) return body(kind, std::true_type{});
    }
    body(kind, std::false_type{});
  });
}

void PackedDots::arrange(const float* from, float* to) const {
  with_form([&](auto kind, auto coarse) {
    arrange_as<kind, coarse>(from, width_, columns_, pair_floats_, ratio_, to);
  });
}

void PackedDots::multiply(const Weight& matrix, const float* arranged, float* out, Index out_stride,
                          float* scratch) const {
  with_form([&](auto kind, auto coarse) {
    multiply_as<kind, coarse>(matrix, arranged, vectors_, columns_, stride(), pair_floats_, out, out_stride, scratch);
  });
}

}  // namespace fastdecode
