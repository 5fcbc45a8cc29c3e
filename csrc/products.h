// Products of the small integers and bf16 numbers within a lane, with the CPU's dot-product instructions if it has
// them.
#pragma once

#include "simd.h"

namespace fastdecode {

// In each lane, the sum of the products of its two signed 16-bit halves.
INLINE Ints multiply_halves(Words a, Words b) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(FASTDECODE_NEON)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  return (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasHalfDots = true;
#else
constexpr bool kHasHalfDots = false;
#endif

INLINE Ints add_products(Ints total, Words a, Words b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(total), __m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(total), __m256i(a), __m256i(b)));
#else
  return total + multiply_halves(a, b);
#endif
}

// In each half of each lane, the sum of the products of its two bytes: small unsigned ones in `a`, signed ones in `b`.
INLINE Halves multiply_bytes(Halves a, Halves b) {
#if defined(__AVX512F__)
  return Halves(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Halves(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#else
  return (a & 255) * Halves(SignedHalves(b << 8) >> 8) + (a >> 8) * Halves(SignedHalves(b) >> 8);
#endif
}

// `add_products` of bytes adds, in each lane, the products of four codes and four signed inputs from -127 to 127.
// Without a dot-product instruction the sums have 16 bits, which is room for eight calls with 4-bit codes.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || (defined(FASTDECODE_NEON) && defined(__ARM_FEATURE_DOTPROD))
constexpr bool kHasByteDots = true;
using ByteSums = Ints;

INLINE Ints add_products(Ints total, Bytes codes, Bytes inputs) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(total), __m512i(codes), __m512i(inputs)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(total), __m256i(codes), __m256i(inputs)));
#else
  return Ints(vdotq_s32(int32x4_t(total), int8x16_t(codes), int8x16_t(inputs)));
#endif
}
#else
constexpr bool kHasByteDots = false;
using ByteSums = Halves;

INLINE Halves add_products(Halves total, Bytes codes, Bytes inputs) {
  return total + multiply_bytes(Halves(codes), Halves(inputs));
}
#endif

INLINE Vec to_floats(Halves sums) { return to_floats(multiply_halves(Words(sums), Words{} + 0x10001)); }

// A "pair" is two bf16 numbers in one lane. A CPU with a bf16 dot product multiplies them at twice fp32's rate.
#if defined(__AVX512BF16__)
constexpr bool kHasPairs = true;
INLINE Vec add_pair_products(Vec total, Vec a, Vec b) { return _mm512_dpbf16_ps(total, __m512bh(a), __m512bh(b)); }
#else
constexpr bool kHasPairs = false;
Vec add_pair_products(Vec total, Vec a, Vec b);  // never called
#endif

INLINE Vec make_pairs(Vec low, Vec high) { return Vec(round_to_bf16(low) >> 16 | round_to_bf16(high)); }

// The lanes of `a` and then of `b`, rounded to bf16.
INLINE Vec to_pairs(Vec a, Vec b) {
#if defined(__AVX512BF16__)
  return Vec(_mm512_cvtne2ps_pbh(b, a));
#else
  return make_pairs(evens(a, b), odds(a, b));
#endif
}

INLINE Vec low_of_pairs(Vec pairs) { return Vec(Words(pairs) << 16); }
INLINE Vec high_of_pairs(Vec pairs) { return Vec(Words(pairs) & 0xffff0000); }

}  // namespace fastdecode
