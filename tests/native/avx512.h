// Lets csrc's AVX-512 code run on an AVX2 CPU: each intrinsic that it uses, lane by lane. Force-include it.
#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define __AVX512F__ 1

namespace emulated {

template <class Out, class In, class Lane>
__attribute__((noinline)) Out each(Lane lane, In) {
  In lanes[64 / sizeof(In)];
  for (unsigned i = 0; i < 64 / sizeof(In); ++i) lanes[i] = lane(i);
  Out out;
  std::memcpy(&out, lanes, 64);
  return out;
}

template <class T, class Vector>
T at(const Vector& vector, int i) {
  T value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + i * sizeof(T), sizeof(T));
  return value;
}

inline float bf16(uint16_t bits) { return at<float>(uint32_t(bits) << 16, 0); }

#define LANES(Out, T, value) each<Out>([&](int i) { return T(value); }, T{})
inline __m512i cvtepu16(int, __m256i a) { return LANES(__m512i, uint32_t, at<uint16_t>(a, i)); }
inline __m512i cvtepu8(int, __m128i a) { return LANES(__m512i, uint32_t, at<uint8_t>(a, i)); }
inline __m512 cvtph(int, __m256i a) { return LANES(__m512, float, _cvtsh_ss(at<uint16_t>(a, i))); }
inline __m512 load(unsigned mask, const float* from) { return LANES(__m512, float, mask >> i & 1 ? from[i] : 0); }
inline __m512 permute(int, __m512i index, __m512 a) { return LANES(__m512, float, a[at<uint32_t>(index, i) & 15]); }

inline __m512i permute_halves(__m512i index, __m512i a) {
  return LANES(__m512i, uint16_t, at<uint16_t>(a, at<uint16_t>(index, i) & 31));
}

inline __m256i cvtps(int, __m512 a, int) {
  return _mm256_set_m128i(_mm256_cvtps_ph(at<__m256>(a, 1), 0), _mm256_cvtps_ph(at<__m256>(a, 0), 0));
}

inline __m512i madd(__m512i a, __m512i b) {
  const auto product = [&](int i) { return at<int16_t>(a, i) * at<int16_t>(b, i); };
  return LANES(__m512i, int32_t, product(2 * i) + product(2 * i + 1));
}

inline __m512i maddubs(__m512i a, __m512i b) {
  const auto product = [&](int i) { return at<uint8_t>(a, i) * at<int8_t>(b, i); };
  return LANES(__m512i, int16_t, product(2 * i) + product(2 * i + 1));
}

inline __m512 dpbf16(__m512 total, __m512bh a, __m512bh b) {
  const auto product = [&](int i) { return bf16(at<uint16_t>(a, i)) * bf16(at<uint16_t>(b, i)); };
  return LANES(__m512, float, total[i] + product(2 * i) + product(2 * i + 1));
}

}  // namespace emulated

#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtepu16_epi32 emulated::cvtepu16
#define _mm512_maskz_cvtepu8_epi32 emulated::cvtepu8
#define _mm512_maskz_cvtph_ps emulated::cvtph
#define _mm512_maskz_cvtps_ph emulated::cvtps
#define _mm512_maskz_loadu_ps emulated::load
#define _mm512_maskz_permutexvar_ps emulated::permute
#define _mm512_permutexvar_epi16 emulated::permute_halves
#define _mm512_madd_epi16 emulated::madd
#define _mm512_maddubs_epi16 emulated::maddubs
#define _mm512_dpbf16_ps emulated::dpbf16
