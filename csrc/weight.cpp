#include "weight.h"

namespace fastdecode {
namespace {

// kLanes adjacent codes, one to a lane.
template <Packing P>
INLINE Ints unpack(const char* from) {
  if constexpr (P == Packing::int8) return load_bytes(from);
  Words words{};
  UNROLL for (int first = 0; first < kLanes; first += 8) {
    const uint32_t word = kLanes < 8 ? read<uint16_t>(from) : read<uint32_t>(from + first / 2);
    words = lane_numbers() >= first ? Words{} + word : words;
  }
  const Ints nibble = (lane_numbers() & 7) ^ (P == Packing::int4 ? 0 : 1);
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

}  // namespace

Weight::Weight(const Tensor* tensors, Packing packing, Index width)
    : packing(packing), dtype(tensors->dtype), rows(tensors->size[0]), width(width), tensors_(tensors) {
  row_bytes = tensors->stride[0] * (dtype == Dtype::f32 ? 4 : dtype == Dtype::u8 ? 1 : 2);
  if (packing == Packing::table4 || packing == Packing::nested4) {
    block_shift_ = __builtin_ctzll(rows * width / tensors[1].size[0]);
  }
}

void Weight::widen(Index index, Index column, Index count, float* to) const {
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
