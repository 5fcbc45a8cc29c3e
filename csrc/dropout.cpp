// The op in fastdecode/ops/dropout.py. A task is a few tokens.
#include "simd.h"
#include "team.h"

namespace fastdecode {
namespace {

template <class Bits>
INLINE Bits scrambled(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x21F0AAADu;
  bits = (bits ^ (bits >> 15)) * 0x735A2D97u;
  return bits ^ (bits >> 15);
}

}  // namespace

void dropout(const Call& call, Team& team) {
  const Tensor &out = call.tensors[0], &x = call.tensors[1], &seeds = call.tensors[2], &lengths = call.tensors[3];
  const uint32_t site = uint32_t(call.scalars[0]), threshold = uint32_t(call.scalars[1]);
  const Vec gain = splat(float(call.scalars[2]));
  const Index tokens = x.size[1], width = x.size[2];
  Words lanes{};
  for (Index lane = 0; lane < kLanes; ++lane) lanes[lane] = uint32_t(lane);
  team.each(x.size[0] * tokens, ceil_div(8192, width), [&](Index index) {
    const Index row = index / tokens, token = index % tokens;
    const uint32_t position = uint32_t(*lengths.at<int32_t>(row)) + uint32_t(token);
    const uint32_t key = scrambled(scrambled(scrambled(uint32_t(*seeds.at<int32_t>(row))) + site) + position);
    for (Index i = 0; i < width; i += kLanes) {
      const Words draws = scrambled(Words(lanes + (key + uint32_t(i)))) >> 8;
      const Vec factor = draws >= threshold ? gain : Vec{};
      store(out.at<float>(row, token) + i, load(x.at<float>(row, token) + i, width - i) * factor, width - i);
    }
  });
}

}  // namespace fastdecode
