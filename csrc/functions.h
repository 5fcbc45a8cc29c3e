// Elementwise functions on vectors, accurate to a few units in fp32's last place.
#pragma once

#include <cmath>

#include "simd.h"

namespace fastdecode {

// Gives exactly 0 below -87, so that -inf masks, and saturates above 88. NaN stays NaN.
INLINE Vec exp(Vec x) {
  const Vec bounded = x > 88.0f ? splat(88.0f) : x;
  const Vec shifted = bounded * 1.44269504f + 12582912.0f;  // adding 1.5·2^23 rounds to an integer
  const Vec n = shifted - 12582912.0f;
  const Vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = r * (1.0f / 720) + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  return x < -87.0f ? Vec{} : series * Vec((Words(shifted) + 127) << 23);
}

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }
INLINE Vec silu(Vec x) { return x / (1.0f + exp(-x)); }

// cap·tanh(x / cap). Near zero, where 1 - e^-2u would cancel, it uses the Taylor series.
INLINE Vec soft_cap(Vec x, float cap) {
  const Vec u = x * (1.0f / cap), square = u * u, small = exp(u < 0.0f ? 2.0f * u : -2.0f * u);
  const Vec far = (u < 0.0f ? small - 1.0f : 1.0f - small) / (1.0f + small) * cap;
  const Vec series =
      1.0f + square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835))));
  return square < 0.06f ? x * series : far;
}

// By Abramowitz and Stegun's formula 7.1.26 for erfc, whose error is under 1.5e-7.
INLINE Vec gelu(Vec x) {
  const Vec z = (x < 0.0f ? -x : x) * 0.70710678f;
  const Vec t = 1.0f / (1.0f + 0.3275911f * z);
  const Vec series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const Vec tail = 0.5f * series * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// In the order of ACTIVATIONS in fastdecode/ops/linear.py.
enum class Activation { none, silu, gelu, gelu_tanh, relu, relu2 };

INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::silu: return silu(x);
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    case Activation::relu: return x < 0.0f ? Vec{} : x;
    case Activation::relu2: return x < 0.0f ? Vec{} : x * x;
    default: return x;
  }
}

// The op `clamped_swiglu`, of one row of `width` gates and then as many values.
inline void clamped_swiglu_row(const float* from, Index width, float limit, float* to) {
  for (Index i = 0; i < width; i += kLanes) {
    const Vec gate = silu(load(from + i, width - i)), value = load(from + width + i, width - i);
    const Vec bounded = value > limit ? splat(limit) : value < -limit ? splat(-limit) : value;
    store(to + i, (gate > limit ? splat(limit) : gate) * bounded, width - i);
  }
}

// max(x, 0) + log(1 + e^-|x|), with the logarithm as 2·atanh(s) for s ≤ 1/3.
INLINE Vec softplus(Vec x) {
  const Vec small = exp(x < 0.0f ? x : -x), s = small / (2.0f + small), square = s * s;
  Vec series = splat(2.0f / 15);
  UNROLL for (int odd = 13; odd > 0; odd -= 2)
    series = series * square + 2.0f / odd;
  return (x < 0.0f ? Vec{} : x) + series * s;
}

}  // namespace fastdecode
