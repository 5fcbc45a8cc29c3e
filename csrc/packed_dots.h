// `Dots` for a packed matrix.
//
// A lane holds one 32-bit word of codes. The k-th codes of all words come out with a shift and a mask, and meet a copy
// of the vector that was put in that order beforehand. For int8 and int4 that copy is in 16-bit integers, with a scale
// for each word's few inputs, which rounds them about a hundred times less than bf16 would. `coarse` makes it 8-bit
// for int4, which takes two thirds of the instructions and rounds about twice as much as bf16.
#pragma once

#include "weight.h"

namespace fastdecode {

class PackedDots {
 public:
  PackedDots(const Weight& like, Index vectors, bool coarse);

  // The floats that one arranged vector takes, and those that `multiply` needs for itself.
  Index stride() const { return columns_ + pair_floats_; }
  Index scratch_floats() const { return 4 * pair_floats_; }

  void arrange(const float* from, float* to) const;
  void multiply(const Weight& matrix, const float* arranged, float* out, Index out_stride, float* scratch) const;

 private:
  template <class Body>
  void with_form(Body&& body) const;

  Packing packing_;
  bool coarse_;
  Index width_, vectors_, columns_, pair_floats_;
};

}  // namespace fastdecode
