// A weight matrix as stored in memory: plain, or quantised. The files in fastdecode/quantization/ describe its tensors.
#pragma once

#include "simd.h"

namespace fastdecode {

// In the order of PACKINGS in fastdecode/quantization/weight.py.
enum class Packing { plain, int8, int4, table4, nested4 };

constexpr Index kPackedColumns = 64;  // a packed row holds a multiple of this many codes

constexpr int code_bits(Packing packing) { return packing == Packing::int8 ? 8 : 4; }
constexpr Index group_columns(Packing packing) { return packing == Packing::int8 ? 64 : 32; }
constexpr bool is_affine(Packing packing) { return packing == Packing::int8 || packing == Packing::int4; }

// How many tensors describe one weight.
constexpr int tensors_of(Packing packing) {
  return packing == Packing::plain ? 1 : is_affine(packing) ? 2 : packing == Packing::table4 ? 3 : 6;
}

// Calls `body` with `packing`, which isn't plain, as a compile-time constant. nested4 is passed as table4.
template <class Body>
INLINE void with_packing(Packing packing, Body&& body) {
  if (packing == Packing::int8) return body(std::integral_constant<Packing, Packing::int8>{});
  if (packing == Packing::int4) return body(std::integral_constant<Packing, Packing::int4>{});
  body(std::integral_constant<Packing, Packing::table4>{});
}

class Weight {
 public:
  Weight() = default;

  // `tensors` are the matrix and then its tables. A stack of matrices counts as one tall matrix.
  Weight(const Tensor* tensors, Packing packing, Index width);

  Packing packing = Packing::plain;
  Dtype dtype = Dtype::f32;
  Index rows = 0, width = 0, row_bytes = 0;

  Weight slice(Index first, Index count) const {
    Weight part = *this;
    part.first_ += first, part.rows = count;
    return part;
  }

  const char* row(Index index) const { return tensors_->data + (first_ + index) * row_bytes; }
  Index groups() const { return round_up(width, kPackedColumns) / group_columns(packing); }

  // A scale and an offset for each group of a row, in an affine packing.
  const Float16* pairs(Index index) const { return tensors_[1].at<Float16>() + (first_ + index) * 2 * groups(); }

  // The 16 values that codes stand for, and the scale of the block that holds an element, in the other packings.
  const float* table() const { return tensors_[2].at<float>(); }
  float block_scale(Index index, Index column) const {
    const Index block = ((first_ + index) * width + column) >> block_shift_;
    if (packing == Packing::table4) return tensors_[1].at<float>()[block];
    const float code = tensors_[4].at<float>()[tensors_[1].at<uint8_t>()[block]];
    return code * tensors_[3].at<float>()[block / 256] + *tensors_[5].at<float>();
  }

  // Writes `count` values of a row as floats. In a packed row, `column` is a multiple of kPackedColumns.
  void widen(Index index, Index column, Index count, float* to) const;

 private:
  const Tensor* tensors_ = nullptr;
  Index first_ = 0;
  int block_shift_ = 0;
};

}  // namespace fastdecode
