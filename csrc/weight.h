// A weight matrix as stored in memory: plain, or quantised. The files in fastdecode/quantization/ describe its tensors.
#pragma once

#include "simd.h"

namespace fastdecode {

// In the order of PACKINGS in fastdecode/quantization/weight.py.
enum class Packing { plain, int8, int4, table4, nested4, zero4, zero8, fp8, fp4, int4_64 };

constexpr Index kPackedColumns = 64;  // a packed row holds a multiple of this many codes

constexpr int code_bits(Packing packing) {
  return packing == Packing::int8 || packing == Packing::zero8 || packing == Packing::fp8 ? 8 : 4;
}
constexpr Index group_columns(Packing packing) {
  return packing == Packing::int8 || packing == Packing::int4_64 ? 64 : 32;
}
constexpr bool is_affine(Packing packing) {
  return packing == Packing::int8 || packing == Packing::int4 || packing == Packing::int4_64;
}
constexpr bool has_zeros(Packing packing) { return packing == Packing::zero4 || packing == Packing::zero8; }
// Whether the size of a group follows from the shape of the scales, and not from `group_columns`.
constexpr bool is_grouped(Packing packing) { return packing >= Packing::zero4 && packing <= Packing::fp4; }

// How many tensors describe one weight.
constexpr int tensors_of(Packing packing) {
  if (is_affine(packing) || packing == Packing::fp8) return 2;
  return packing == Packing::plain ? 1 : packing == Packing::nested4 ? 6 : 3;
}

// Calls `body` with `packing`, neither plain nor grouped, as a compile-time constant. nested4 is passed as table4.
template <class Body>
INLINE void with_packing(Packing packing, Body&& body) {
  if (packing == Packing::int8) return body(std::integral_constant<Packing, Packing::int8>{});
  if (packing == Packing::int4) return body(std::integral_constant<Packing, Packing::int4>{});
  if (packing == Packing::int4_64) return body(std::integral_constant<Packing, Packing::int4_64>{});
  body(std::integral_constant<Packing, Packing::table4>{});
}

template <class Body>
INLINE void with_grouped_packing(Packing packing, Body&& body) {
  if (packing == Packing::zero4) return body(std::integral_constant<Packing, Packing::zero4>{});
  if (packing == Packing::zero8) return body(std::integral_constant<Packing, Packing::zero8>{});
  if (packing == Packing::fp8) return body(std::integral_constant<Packing, Packing::fp8>{});
  body(std::integral_constant<Packing, Packing::fp4>{});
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
  Index bytes_of(Index columns) const {
    return packing != Packing::plain ? columns * code_bits(packing) / 8 : columns * (dtype == Dtype::f32 ? 4 : 2);
  }
  Index groups() const { return round_up(width, kPackedColumns) / group_columns(packing); }

  // A scale and an offset for each group of a row, in an affine packing.
  const Float16* pairs(Index index) const { return tensors_[1].at<Float16>() + (first_ + index) * 2 * groups(); }

  // The 16 values that codes stand for, and the scale of the block that holds an element, in table4 and nested4.
  const float* table() const { return tensors_[2].at<float>(); }
  float block_scale(Index index, Index column) const {
    const Index block = ((first_ + index) * width + column) >> block_shift_;
    if (packing == Packing::table4) return tensors_[1].at<float>()[block];
    const float code = tensors_[4].at<float>()[tensors_[1].at<uint8_t>()[block]];
    return code * tensors_[3].at<float>()[block / 256] + *tensors_[5].at<float>();
  }

  // In an affine or a grouped packing, a group has 2^group_shift columns.
  int group_shift() const { return block_shift_; }

  // In a grouped packing a row has `scale_count` scales. Only fp4 has outer scales.
  Index scale_count() const { return tensors_[1].size[1]; }
  template <class T>
  const T* scales(Index index) const {
    return tensors_[1].at<T>() + (first_ + index) * scale_count();
  }
  float outer_scale(Index index) const { return read<float>(tensors_[2].at<float>() + first_ + index); }
  Index rows_to_end() const { return tensors_->size[0] - first_; }

  // The input that each column belongs to, or null if they are in order. The entries have not been checked.
  const int32_t* order() const {
    if (!has_zeros(packing) || !tensors_[2].size[0]) return nullptr;
    return tensors_[2].at<int32_t>() + first_ / (tensors_->size[0] / tensors_[2].size[0]) * width;
  }

  // Writes `count` values of a row as floats. In a packed row, `column` is a multiple of kPackedColumns.
  void widen(Index index, Index column, Index count, float* to) const;

  // For integer codes: writes the scale and the offset of each group that those columns touch, and returns how many.
  Index widen_pairs(Index index, Index column, Index count, float* to) const;

 private:
  const Tensor* tensors_ = nullptr;
  Index first_ = 0;
  int block_shift_ = 0;
};

}  // namespace fastdecode
