#include "weight.h"

#include "small_floats.h"

namespace fastdecode {
namespace {

// kLanes adjacent codes, one to a lane.
template <Packing P>
INLINE Ints unpack(const char* from) {
  if constexpr (code_bits(P) == 8) return load_bytes(from);
  Words words{};
  UNROLL for (int first = 0; first < kLanes; first += 8) {
    const uint32_t word = kLanes < 8 ? read<uint16_t>(from) : read<uint32_t>(from + first / 2);
    words = lane_numbers() >= first ? Words{} + word : words;
  }
  const Ints nibble = (lane_numbers() & 7) ^ (P == Packing::table4 ? 1 : 0);
  return Ints(words >> Words(4 * nibble) & 15);
}

template <Packing P>
void widen_packed(const Weight& weight, Index index, Index column, Index count, float* to) {
  constexpr Index kGroup = group_columns(P);
  const char* codes = weight.row(index) + column * code_bits(P) / 8;
  const Float16* pairs = is_affine(P) ? weight.pairs(index) + 2 * (column / kGroup) : nullptr;
  const Table table(is_affine(P) ? nullptr : weight.table());
  for (Index first = 0; first < count; first += kGroup) {
    const float scale = is_affine(P) ? widen_one(pairs[0]) : weight.block_scale(index, column + first);
    const float offset = is_affine(P) ? widen_one(pairs[1]) : 0.0f;
    UNROLL for (Index i = 0; i < kGroup; i += kLanes) {
      const Ints code = unpack<P>(codes + (first + i) * code_bits(P) / 8);
      const Vec value = is_affine(P) ? to_floats(code) * scale + offset : table[code] * scale;
      store(to + first + i, value, count - first - i);
    }
    if (is_affine(P)) pairs += 2;
  }
}

template <Packing P>
void widen_grouped(const Weight& weight, Index index, Index column, Index count, float* to) {
  constexpr Index kStep = P == Packing::fp4 ? 16 : 32;  // the smallest group
  const char* codes = weight.row(index) + column * code_bits(P) / 8;
  const auto* scales = weight.scales<std::conditional_t<P == Packing::fp4, uint8_t, uint32_t>>(index);
  const float outer = P == Packing::fp4 ? weight.outer_scale(index) : 1.0f;
  const int shift = weight.group_shift();
  const Table table(kE2m1);
  for (Index first = 0; first < count; first += kStep) {
    const auto* stored = scales + ((column + first) >> shift);
    const uint32_t word = P == Packing::fp4 ? *stored : read<uint32_t>(stored);
    const uint32_t bits = has_zeros(P) ? word & ~255u : word;
    const float scale = P == Packing::fp4 ? widen_one({uint16_t(word << 7)}) * kE4m3Unit * outer : read<float>(&bits);
    UNROLL for (Index i = first; i < first + kStep; i += kLanes) {
      const char* from = codes + i * code_bits(P) / 8;
      const Vec value = P == Packing::fp8   ? load_e4m3(from) * kE4m3Unit
                        : P == Packing::fp4 ? table[unpack<P>(from)]
                                            : to_floats(unpack<P>(from) - int32_t(word & 255));
      store(to + i, value * scale, count - i);
    }
  }
}

}  // namespace

Weight::Weight(const Tensor* tensors, Packing packing, Index width)
    : packing(packing), dtype(tensors->dtype), rows(tensors->size[0]), width(width), tensors_(tensors) {
  row_bytes = tensors->stride[0] * (dtype == Dtype::f32 ? 4 : dtype == Dtype::u8 ? 1 : 2);
  if (packing == Packing::table4 || packing == Packing::nested4) {
    block_shift_ = __builtin_ctzll(rows * width / tensors[1].size[0]);
  }
  if (is_affine(packing)) block_shift_ = __builtin_ctzll(group_columns(packing));
  while (is_grouped(packing) && scale_count() << block_shift_ < round_up(width, kPackedColumns)) ++block_shift_;
}

Index Weight::widen_pairs(Index index, Index column, Index count, float* to) const {
  const Index first = column >> block_shift_, touched = ((column + count - 1) >> block_shift_) - first + 1;
  if (is_affine(packing)) {
    const Float16* from = pairs(index) + 2 * first;
    for (Index i = 0; i < 2 * touched; i += kLanes) store(to + i, load(from + i, 2 * touched - i), 2 * touched - i);
    return touched;
  }
  for (Index i = 0; i < touched; ++i) {
    const uint32_t word = read<uint32_t>(scales<uint32_t>(index) + first + i), bits = word & ~255u;
    to[2 * i] = read<float>(&bits), to[2 * i + 1] = -to[2 * i] * float(word & 255);
  }
  return touched;
}

void Weight::widen(Index index, Index column, Index count, float* to) const {
  if (is_grouped(packing)) {
    return with_grouped_packing(packing, [&](auto kind) { widen_grouped<kind>(*this, index, column, count, to); });
  }
  if (packing != Packing::plain) {
    return with_packing(packing, [&](auto kind) { widen_packed<kind>(*this, index, column, count, to); });
  }
  with_type(dtype, [&](auto type) {
    const auto* from = reinterpret_cast<const decltype(type)*>(row(index)) + column;
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
    if (i < count) store(to + i, load(from + i, count - i), count - i);
  });
}

}  // namespace fastdecode
