#include "dots.h"

#include "small_floats.h"

namespace fastdecode {
namespace {

// The matrix is cut into a few equal ranges of rows, called streams, and one row of each is read at a time. Hardware
// prefetches such long sequential reads far better than it does several adjacent rows. With 16 registers, the sums of
// four input vectors leave room for only three streams.
constexpr int kStreams = 4, kStreamsOfMany = kRegisters > 16 ? 4 : 3;
constexpr int kVectorsAtOnce = kRegisters > 16 ? 5 : 4, kPairVectorsAtOnce = 6;
constexpr Index kStep = 2 * kLanes;

template <class T, bool Pairs, int Vectors, int Streams>
INLINE void accumulate(const T* const (&rows)[Streams], Index column, const float* x, Index stride,
                       Vec (&totals)[Vectors * Streams]) {
  constexpr bool kCrowded = Vectors * Streams + 2 * Streams + 2 > kRegisters;
  UNROLL for (int half = 0; half < (Pairs ? 1 : 2); ++half) {
    Vec weights[Streams];
    UNROLL for (int s = 0; s < Streams; ++s) {
      const T* from = rows[s] + column;
      if constexpr (Pairs) {
        weights[s] = read<Vec>(from);
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        // The even elements convert to fp32 in one instruction, and so do the odd ones.
        weights[s] = half ? high_of_pairs(read<Vec>(from)) : low_of_pairs(read<Vec>(from));
      } else {
        weights[s] = load(from + half * kLanes);
      }
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      Vec input = load(x + v * stride + half * kLanes);
      keep_order(input);
      UNROLL for (int s = 0; s < Streams; ++s) {
        Vec& total = totals[v * Streams + s];
        if constexpr (Pairs) {
          total = add_pair_products(total, weights[s], input);
        } else {
          total += weights[s] * input;
        }
        keep_order(total);
      }
    }
    if (kCrowded) asm volatile("" ::: "memory");  // too few registers: make the compiler reload the weights
  }
}

template <class T, bool Pairs, int Vectors, int Streams>
INLINE void dot_rows(const T* const (&rows)[Streams], Index width, const float* x, Index stride, Index& fetched,
                     Index pace, float* sums) {
  constexpr int kTotals = Vectors * Streams;
  constexpr Index kBytes = kStep * sizeof(T), kSteps = kBytes < 64 ? 64 / kBytes : 1;  // for each cache line
  Vec totals[kTotals] = {};
  Index column = 0;
  const auto step = [&]() __attribute__((always_inline)) {
    accumulate<T, Pairs, Vectors>(rows, column, x, stride, totals);
    column += kStep, x += Pairs ? kLanes : kStep;
  };
  while (column + kSteps * kStep <= width) {
    UNROLL for (int s = 0; s < Streams; ++s) {
      for (Index line = 0; line < kBytes; line += 64) prefetch(rows[s], fetched + line);
    }
    fetched += pace;
    if constexpr (kSteps == 1) {
      step();  // GCC would apply the UNROLL of a single turn to the loop around it
    } else {
      UNROLL for (Index i = 0; i < kSteps; ++i)
        step();
    }
  }
  for (; __builtin_expect(column < width, 0); column += kStep, x += Pairs ? kLanes : kStep) {
    T padded[Streams][kStep] = {};
    const T* tails[Streams];
    UNROLL for (int s = 0; s < Streams; ++s) {
      tails[s] = column + kStep <= width ? rows[s] + column : padded[s];
      for (Index i = 0; column + kStep > width && i < width - column; ++i) padded[s][i] = read<T>(rows[s] + column + i);
    }
    accumulate<T, Pairs, Vectors>(tails, 0, x, stride, totals);
  }
  sum_all<kTotals>(totals, sums);
}

template <class T, bool Pairs, int Streams, int MostVectors>
void multiply_as(const T* matrix, Index count, Index width, const float* x, Index vectors, Index stride, float* out,
                 Index out_stride, Index ahead) {
  const Index length = ceil_div(count, Streams), groups = ceil_div(vectors, MostVectors);
  const Index smaller = vectors / groups, larger = vectors % groups;
  // The rows are in the cache after the first group of vectors. So that memory stays busy, each group prefetches an
  // equal share of the next rows.
  ahead += width * Index(sizeof(T)) * (groups - 1) / groups;
  const Index pace = ceil_div(most(64, kStep * sizeof(T)), groups);
  for (Index i = 0; i < length; ++i) {
    Index index[Streams];
    const T* rows[Streams];
    UNROLL for (int s = 0; s < Streams; ++s) {
      index[s] = least(i + s * length, count - 1);
      rows[s] = matrix + index[s] * width;
    }
    Index fetched = ahead;
    for (Index group = 0, first = 0; group < groups; ++group) {
      const Index own = smaller + (group < larger);
      with_constant<MostVectors>(own, [&](auto n) __attribute__((always_inline)) {
        constexpr int kVectors = decltype(n)::value;
        float sums[MostVectors * Streams + kLanes];
        dot_rows<T, Pairs, kVectors>(rows, width, x + first * stride, stride, fetched, pace, sums);
        UNROLL for (int t = 0; t < kVectors * Streams; ++t)
          out[(first + t / Streams) * out_stride + index[t % Streams]] = sums[t];
      });
      first += own;
    }
  }
}

}  // namespace

void Dots::arrange(const float* from, float* to) const {
  for (Index i = 0; i < width_; i += kStep) {
    const Vec a = load(from + i, width_ - i), b = load(from + least(i + kLanes, width_), width_ - i - kLanes);
    if (pairs_) {
      store(to + i / 2, to_pairs(a, b));
    } else {
      store(to + i, dtype_ == Dtype::bf16 ? evens(a, b) : a);
      store(to + i + kLanes, dtype_ == Dtype::bf16 ? odds(a, b) : b);
    }
  }
}

void Dots::multiply(const void* matrix, Index rows, const float* arranged, float* out, Index out_stride,
                    Index ahead) const {
  with_cache_type(dtype_, [&](auto type) {
    using T = decltype(type);
    constexpr bool kPairable = kHasPairs && std::is_same_v<T, BFloat16>;
    constexpr int kPaired = kPairable ? kPairVectorsAtOnce : kVectorsAtOnce;
    const auto run = pairs_         ? multiply_as<T, kPairable, kStreamsOfMany, kPaired>
                     : vectors_ > 2 ? multiply_as<T, false, kStreamsOfMany, kVectorsAtOnce>
                                    : multiply_as<T, false, kStreams, 2>;
    run(static_cast<const T*>(matrix), rows, width_, arranged, vectors_, stride(), out, out_stride, ahead);
  });
}

}  // namespace fastdecode
