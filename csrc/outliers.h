// Finds the inputs that are too large to share a unit with their neighbours.
//
// The integer kernels round a few adjacent inputs with one unit, which the largest of them sets. Real models have a few
// channels that are hundreds of times the rest, and those would leave their neighbours no bits. So the kernels round
// the vector without them, and multiply them in fp32. Which inputs they are depends on the token's own vector alone.
#pragma once

#include <limits>

#include "simd.h"

namespace fastdecode {

// How many times the typical peak an outlier is, if `sharing` inputs have one unit. The peak is about two standard
// deviations, so a gated MLP's long tail seldom counts. A bf16 model's 16-bit integers have bits to spare.
constexpr float outlier_ratio(int input_bits, int sharing, bool coarse) {
  if (coarse && input_bits == 16) return sharing > 16 ? 256 : 1024;
  return sharing > 16 ? 10 : 16;
}

INLINE Vec magnitude(Vec value) { return Vec(Words(value) & 0x7fffffff); }

// Makes 0 of what is above `limit` in magnitude. A NaN stays.
template <int Span, int PerWord>
INLINE void drop_outliers(Vec (&vectors)[Span][PerWord], Vec limit) {
  UNROLL for (int i = 0; i < Span * PerWord; ++i) {
    Vec& vector = vectors[i / PerWord][i % PerWord];
    vector = magnitude(vector) > limit ? Vec{} : vector;
  }
}

// About the geometric mean of the peaks that are above 0 and at most `limit`: a float's bits are nearly its logarithm.
template <int Count>
INLINE float geometric_mean(const Vec (&peaks)[Count], float limit) {
  Vec totals[2] = {};  // of the bits, and of the peaks
  UNROLL for (int i = 0; i < Count; ++i) {
    const Vec counted = peaks[i] <= limit ? peaks[i] : Vec{};
    totals[0] += to_floats(Ints(counted));
    totals[1] += counted > 0 ? splat(1) : Vec{};
  }
  const Vec sums = sum_each<2>(totals);
  const int32_t bits = sums[1] > 0 ? int32_t(sums[0] / sums[1]) : 0;
  return bits ? read<float>(&bits) : limit;
}

// Calls `found` with the column of each outlier, and returns the magnitude above which an input is one.
//
// The columns are dealt into 64 sets, each with its peak. The typical peak is the mean of the peaks below their own
// mean, so it holds even if most sets have an outlier.
template <class Found>
INLINE float find_outliers(const float* x, Index width, float ratio, Found&& found) {
  constexpr int kSets = 64, kVecs = kSets / kLanes;
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  Vec peaks[kVecs] = {};
  Index first = 0;
  for (; first + kSets <= width; first += kSets) {
    UNROLL for (int i = 0; i < kVecs; ++i)
      peaks[i] = larger(magnitude(load(x + first + i * kLanes)), peaks[i]);
  }
  if (first < width) {
    UNROLL for (int i = 0; i < kVecs; ++i) {
      const Index at = least(first + i * kLanes, width);
      peaks[i] = larger(magnitude(load(x + at, width - at)), peaks[i]);
    }
  }
  Vec highest = peaks[0], lowest = -peaks[0];  // the second is negated
  UNROLL for (int i = 1; i < kVecs; ++i) {
    highest = larger(peaks[i], highest);
    lowest = larger(-peaks[i], lowest);
  }
  const float top = largest(highest);
  if (top <= ratio * -largest(lowest)) return kInfinity;
  const float limit = ratio * geometric_mean(peaks, geometric_mean(peaks, kInfinity));
  if (top <= limit) return kInfinity;
  float each[kSets];
  std::memcpy(each, peaks, sizeof each);
  for (Index set = 0; set < kSets; ++set) {
    if (each[set] <= limit) continue;
    for (Index column = set; column < width; column += kSets) {
      if (__builtin_fabsf(x[column]) > limit) found(column);
    }
  }
  return limit;
}

// What each byte of codes stands for before it is scaled: in an even column, and in an odd one.
struct CodeValues {
  float of[2][256] = {};

  template <class Value>
  constexpr CodeValues(int bits, Value value) {
    for (int byte = 0; byte < 256; ++byte) {
      of[0][byte] = value(bits == 8 ? byte : byte & 15);
      of[1][byte] = value(bits == 8 ? byte : byte >> 4);
    }
  }
};

template <int Bits>
inline constexpr CodeValues kIntegerCodes(Bits, [](int code) { return float(code); });

// The outliers of one vector, for the kernels that take a few tokens. It lies in the vector's arranged copy.
struct __attribute__((may_alias)) Outliers {
  struct __attribute__((may_alias)) Entry {
    const float* codes;    // what each value of its byte stands for
    uint32_t byte, scale;  // their places in a row
    float value;
  };

  Index count;
  Entry entries[];

  // The floats that it takes, with room for every column.
  static Index floats(Index width) { return round_up((sizeof(Outliers) + width * sizeof(Entry)) / sizeof(float), 16); }

  const Entry* begin() const { return entries; }
  const Entry* end() const { return entries + count; }

  // Lists the outliers of `x`, and returns the magnitude above which an input is one.
  template <int Bits, class ScaleOf>
  float find(const float* x, Index width, float ratio, const CodeValues& codes, ScaleOf&& scale_of) {
    count = 0;
    return find_outliers(x, width, ratio, [&](Index column) {
      entries[count++] = {codes.of[column % 2], uint32_t(column * Bits / 8), uint32_t(scale_of(column)), x[column]};
    });
  }

  // Adds their products with some rows, without offsets, to `sums`.
  template <int Rows>
  INLINE void add(const float* const (&words)[Rows], const float* const (&scales)[Rows], float* sums) const {
    if (!count) return;
    float totals[Rows] = {};
    for (const Entry& entry : *this) {
      UNROLL for (int row = 0; row < Rows; ++row) {
        const uint8_t byte = reinterpret_cast<const uint8_t*>(words[row])[entry.byte];
        totals[row] += entry.codes[byte] * scales[row][entry.scale] * entry.value;
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row)
      sums[row] += totals[row];
  }
};

}  // namespace fastdecode
