// Where a row's recurrent state is, for the ops that take `slots`.
#pragma once

#include "call.h"

namespace fastdecode {

struct Place {
  Index slot;   // the index into the state's first dimension
  Index count;  // the tokens to run: the row's real ones, or none if its slot is out of range
};

inline Place find_place(const Tensor& state, const Tensor& counts, const Tensor& slots, Index row, Index tokens) {
  const Index slot = slots ? *slots.at<int32_t>(row) : row;
  return {slot, slot >= 0 && slot < state.size[0] ? real_tokens(counts, row, tokens) : 0};
}

}  // namespace fastdecode
