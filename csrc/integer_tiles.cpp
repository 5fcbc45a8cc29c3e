// As in panel.cpp, a lane is a token and the weight is broadcast, but here a word holds four codes or four inputs.
#include "arrange.h"
#include "products.h"
#include "tiles.h"

namespace fastdecode {
namespace {

constexpr Index kRun = IntegerTiles::kRun, kRunLines = IntegerTiles::kRunLines, kDepth = IntegerTiles::kDepth;
constexpr int kRunWords = kRun / 4;

// A slice of one row, with a byte for each code. Eight adjacent codes make one word in each of the two planes: with 4
// bits the even and the odd codes, and with 8 bits the first four and the last four.
struct Slice {
  uint32_t planes[2][kDepth / 8];
  float pairs[2 * kDepth / kRun];  // each group's scale and offset
};
static_assert(sizeof(Slice) * IntegerTiles::kRows == sizeof(float) * IntegerTiles::kScratchFloats);

template <int Bits>
void read_slice(const Weight& block, Index row, Index column, Index depth, Slice& slice) {
  const float* words = reinterpret_cast<const float*>(block.row(row) + column * Bits / 8);
  const Index count = depth * Bits / 32;
  for (Index i = 0; i < depth / 8; i += kLanes) {
    Words first, second;
    if constexpr (Bits == 4) {
      const Words both = Words(load(words + i, count - i));
      first = both & 0x0f0f0f0f, second = both >> 4 & 0x0f0f0f0f;
    } else {
      const Vec a = load(words + 2 * i, count - 2 * i);
      const Vec b = load(words + least(2 * i + kLanes, count), count - 2 * i - kLanes);
      first = Words(evens(a, b)) ^ kByteCodeBias * 0x01010101u,
      second = Words(odds(a, b)) ^ kByteCodeBias * 0x01010101u;
    }
    std::memcpy(slice.planes[0] + i, &first, sizeof first);
    std::memcpy(slice.planes[1] + i, &second, sizeof second);
  }
  const Index groups = block.widen_pairs(row, column, depth, slice.pairs);
  for (Index i = 0; Bits == 8 && kByteCodeBias && i < groups; ++i)
    slice.pairs[2 * i + 1] += kByteCodeBias * slice.pairs[2 * i];
}

// Adds the products of kTileRows slices to `out`. A group has 2^shift runs.
template <int Vecs>
void multiply_tile(const Slice* rows, const Line* lines, Index runs, int shift, Line* out) {
  for (Index run = 0; run < runs; ++run, lines += kRunLines) {
    ByteSums sums[kTileRows][Vecs] = {};
    UNROLL for (int k = 0; k < kRunWords; ++k) {
      Bytes inputs[Vecs];
      UNROLL for (int v = 0; v < Vecs; ++v) {
        inputs[v] = Bytes(lines[k].vecs[v]);
        keep_order(inputs[v]);
      }
      UNROLL for (int r = 0; r < kTileRows; ++r) {
        const Bytes codes = Bytes(rows[r].planes[k % 2][run * kRunWords / 2 + k / 2] + Words{});
        UNROLL for (int v = 0; v < Vecs; ++v) {
          sums[r][v] = add_products(sums[r][v], codes, inputs[v]);
          keep_order(sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < kTileRows; ++r) {
      const Vec scale = splat(rows[r].pairs[2 * (run >> shift)]), offset = splat(rows[r].pairs[2 * (run >> shift) + 1]);
      UNROLL for (int v = 0; v < Vecs; ++v) {
        const Vec total = out[r].vecs[v] + offset * lines[kRunWords + 1].vecs[v];
        out[r].vecs[v] = total + to_floats(sums[r][v]) * lines[kRunWords].vecs[v] * scale;
      }
    }
  }
}

}  // namespace

void IntegerTiles::pack(const float* const* tokens, Index count, Line* panel, Index vec) const {
  for (Index first = 0; first < width_; first += kRun, panel += kRunLines) {
    Vec columns[kRun / kLanes][kLanes] = {};
    for (Index part = 0; part < kRun / kLanes; ++part) {
      const Index at = least(first + part * kLanes, width_);
      for (Index lane = 0; lane < count; ++lane) columns[part][lane] = load(tokens[lane] + at, width_ - at);
      transpose(columns[part]);
    }
    // `store_rounded` joins the even and the odd ones of each eight columns, which is the order of 4-bit codes.
    Vec dealt[kRun / 8][8], words[kRunWords];
    UNROLL for (int i = 0; i < kRun; ++i)
      dealt[i / 8][bits_ == 4 ? i % 8 : i % 4 * 2 + i % 8 / 4] = columns[i / kLanes][i % kLanes];
    const auto [unit, total] = store_rounded<8>(dealt, reinterpret_cast<float*>(words));
    UNROLL for (int k = 0; k < kRunWords; ++k)
      panel[k].vecs[vec] = words[k];
    panel[kRunWords].vecs[vec] = unit, panel[kRunWords + 1].vecs[vec] = total;
  }
}

void IntegerTiles::multiply(const Weight& block, const Panels& panels, float* scratch, Line* sums) const {
  Slice* slices = reinterpret_cast<Slice*>(scratch);
  const Index rows = round_up(block.rows, kTileRows), width = round_up(width_, kRun);
  const int shift = block.group_shift() - __builtin_ctz(kRun);
  Lookahead fetch(block, ceil_div(width, kDepth) * panels.count() * rows / kTileRows);
  std::memset(static_cast<void*>(sums), 0, panels.count() * kRows * sizeof(Line));
  for (Index column = 0; column < width; column += kDepth) {
    const Index depth = least(kDepth, width - column);
    for (Index row = 0; row < rows; ++row)
      (bits_ == 4 ? read_slice<4> : read_slice<8>)(block, least(row, block.rows - 1), column, depth, slices[row]);
    for (Index panel = 0; panel < panels.count(); ++panel) {
      const Line* inputs = panels.lines + panel * lines() + column / kRun * kRunLines;
      for (Index row = 0; row < rows; row += kTileRows) {
        fetch();
        with_constant<kPanelVecs>(panels.vecs(panel), [&](auto vecs) {
          multiply_tile<vecs>(slices + row, inputs, depth / kRun, shift, sums + panel * kRows + row);
        });
      }
    }
  }
}

}  // namespace fastdecode
