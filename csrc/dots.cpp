#include "dots.h"

namespace fastdecode {
namespace {

// Rows are read four at a time, a quarter of the matrix apart. Each is then part of one long stream, which the
// hardware prefetches far better than it does four adjacent rows.
constexpr int kStreams = 4;
constexpr int kVectorsAtOnce = kRegisters / 8;
constexpr Index kStep = 2 * kLanes;
constexpr Index kPrefetchBytes = 1024;

template <class T, bool Pairs, int Vectors>
INLINE void accumulate(const T* const (&rows)[kStreams], Index column, const float* x, Index stride,
                       Vec (&totals)[Vectors * kStreams]) {
  UNROLL for (int s = 0; s < kStreams; ++s) {
    const T* from = rows[s] + column;
    if constexpr (Pairs) {
      const Vec pairs = read<Vec>(from);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        totals[v * kStreams + s] = add_pair_products(totals[v * kStreams + s], pairs, load(x + v * stride));
      }
    } else {
      // bf16 widens by one shift or one mask if its even and odd elements are taken apart.
      constexpr bool kSplit = std::is_same_v<T, BFloat16>;
      const Vec first = kSplit ? low_of_pairs(read<Vec>(from)) : load(from);
      const Vec second = kSplit ? high_of_pairs(read<Vec>(from)) : load(from + kLanes);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        totals[v * kStreams + s] += first * load(x + v * stride);
        totals[v * kStreams + s] += second * load(x + v * stride + kLanes);
      }
    }
  }
}

template <class T, bool Pairs, int Vectors>
INLINE void dot_rows(const T* const (&rows)[kStreams], Index width, const float* x, Index stride, Index ahead,
                     float* sums) {
  constexpr int kTotals = Vectors * kStreams;
  Vec totals[kTotals] = {};
  Index column = 0;
  for (; column + kStep <= width; column += kStep, x += Pairs ? kLanes : kStep) {
    UNROLL for (int s = 0; s < kStreams; ++s) {
      for (Index line = 0; line < kStep * Index(sizeof(T)); line += 64) prefetch(rows[s] + column, ahead + line);
    }
    accumulate<T, Pairs, Vectors>(rows, column, x, stride, totals);
  }
  if (__builtin_expect(column < width, 0)) {
    T padded[kStreams][kStep] = {};
    const T* tails[kStreams];
    for (int s = 0; s < kStreams; ++s) {
      std::memcpy(padded[s], rows[s] + column, (width - column) * sizeof(T));
      tails[s] = padded[s];
    }
    accumulate<T, Pairs, Vectors>(tails, 0, x, stride, totals);
  }
  constexpr int kAtOnce = kTotals < kLanes ? kTotals : kLanes;
  UNROLL for (int i = 0; i < kTotals; i += kAtOnce)
    store(sums + i, sum_each<kAtOnce>(totals + i));
}

template <class T, bool Pairs>
void multiply_as(const T* matrix, Index count, Index width, const float* x, Index vectors, Index stride, float* out,
                 Index out_stride) {
  const Index length = ceil_div(count, kStreams);
  for (Index i = 0; i < length; ++i) {
    Index index[kStreams];
    const T* rows[kStreams];
    UNROLL for (int s = 0; s < kStreams; ++s) {
      index[s] = least(i + s * length, count - 1);
      rows[s] = matrix + index[s] * width;
    }
    for (Index first = 0; first < vectors; first += kVectorsAtOnce) {
      // Later passes find their rows in the cache, and fetch the next ones meanwhile.
      const Index ahead = kPrefetchBytes + (first ? width * Index(sizeof(T)) : 0);
      with_constant<kVectorsAtOnce>(vectors - first, [&](auto n) __attribute__((always_inline)) {
        constexpr int kVectors = decltype(n)::value;
        float sums[kVectorsAtOnce * kStreams + kLanes];
        dot_rows<T, Pairs, kVectors>(rows, width, x + first * stride, stride, ahead, sums);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          UNROLL for (int s = 0; s < kStreams; ++s)
            out[(first + v) * out_stride + index[s]] = sums[v * kStreams + s];
        }
      });
    }
  }
}

}  // namespace

void Dots::arrange(const float* from, float* to) const {
  for (Index i = 0; i < width_; i += kStep) {
    const Vec a = load(from + i, width_ - i), b = load(from + least(i + kLanes, width_), width_ - i - kLanes);
    if (pairs_) {
      store(to + i / 2, make_pairs(evens(a, b), odds(a, b)));
    } else {
      store(to + i, dtype_ == Dtype::bf16 ? evens(a, b) : a);
      store(to + i + kLanes, dtype_ == Dtype::bf16 ? odds(a, b) : b);
    }
  }
}

void Dots::multiply(const void* matrix, Index rows, const float* arranged, float* out, Index out_stride) const {
  with_type(dtype_, [&](auto type) {
    using T = decltype(type);
    constexpr bool kPairable = kHasPairs && std::is_same_v<T, BFloat16>;
    const auto run = pairs_ ? multiply_as<T, kPairable> : multiply_as<T, false>;
    run(static_cast<const T*>(matrix), rows, width_, arranged, vectors_, stride(), out, out_stride);
  });
}

}  // namespace fastdecode
