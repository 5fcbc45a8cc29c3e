// Fetches memory into the L2 cache at an even pace, from within a loop of arithmetic. A burst of prefetches would stall
// that loop. The memory is read as two streams, which is faster than one.
#pragma once

#include "simd.h"

namespace fastdecode {

class Lookahead {
 public:
  // It takes `calls` calls to fetch `bytes`. Fewer than one for each 128 bytes leave gaps.
  Lookahead(const char* start, Index bytes, Index calls)
      : next_(start), half_(bytes / 2), pace_(ceil_div(half_, calls)) {}

  INLINE void operator()() {
    prefetch<2>(next_, fetched_), prefetch<2>(next_, fetched_ + half_);
    fetched_ += pace_;
  }

 private:
  const char* next_;
  Index half_, pace_, fetched_ = 0;
};

}  // namespace fastdecode
