// `Dots` for a quantised matrix.
//
// A lane holds one 32-bit word of codes. A shift and a mask extract the k-th code of every word, and those are
// multiplied by a copy of the input vector that `arrange` has put in the same order. For int8 and int4 that copy is in
// 16-bit integers, with one scale for the inputs of each word, so its rounding error is about a hundredth of bf16's.
// With `coarse`, int4 uses 8-bit integers: two thirds of the instructions, and about twice the rounding error of bf16.
// An arranged vector holds the rounded inputs, the sum of each group's inputs, and then its `Outliers`.
#pragma once

#include "outliers.h"
#include "weight.h"

namespace fastdecode {

class PackedDots {
 public:
  PackedDots(const Weight& like, Index vectors, bool coarse);

  // The floats that one arranged vector takes, and the floats of scratch memory that `multiply` needs.
  Index stride() const { return columns_ + pair_floats_ + Outliers::floats(width_); }
  Index scratch_floats() const { return 4 * pair_floats_; }

  void arrange(const float* from, float* to) const;
  void multiply(const Weight& matrix, const float* arranged, float* out, Index out_stride, float* scratch) const;

 private:
  template <class Body>
  void with_form(Body&& body) const;

  Packing packing_;
  bool coarse_;
  float ratio_;  // of an outlier
  Index width_, vectors_, columns_, pair_floats_;
};

}  // namespace fastdecode
