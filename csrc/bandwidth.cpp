// For fastdecode/measure/bandwidth.py: sums a buffer to measure the read bandwidth, which limits decoding.
#include "simd.h"
#include "team.h"

namespace fastdecode {

void bandwidth(const Call& call, Team& team) {
  const Tensor &totals = call.tensors[0], &streams = call.tensors[1];  // (tasks,) and (tasks, streams, length)
  const Index ahead = Index(call.scalars[0]), length = streams.size[2];
  constexpr Index kLine = 16;
  team.run(streams.size[0], [&](Index task) {
    with_constant<8>(streams.size[1], [&](auto count) {
      constexpr int kStreams = decltype(count)::value;
      Ints total{};
      const float* first = streams.at<float>(task);
      for (Index i = 0; i + kLine <= length; i += kLine) {
        UNROLL for (int s = 0; s < kStreams; ++s) {
          const float* line = first + s * length + i;
          if (ahead) prefetch(line, ahead);
          UNROLL for (Index at = 0; at < kLine; at += kLanes)
            total ^= read<Ints>(line + at);
        }
      }
      *totals.at<float>(task) = sum(Vec(total));
    });
  });
}

}  // namespace fastdecode
