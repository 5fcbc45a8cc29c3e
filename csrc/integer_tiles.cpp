// As in panel.cpp, a lane is a token and the weight is broadcast, but here a word holds several codes or inputs: four
// bytes for 4-bit codes, and two halves for 8-bit codes.
#include "arrange.h"
#include "products.h"
#include "tiles.h"

namespace fastdecode {
namespace {

constexpr Index kRun = IntegerTiles::kRun, kDepth = IntegerTiles::kDepth;

// A slice of one row, with each code in twice its bits. A stored word's even codes are in plane 0, its odd ones in 1.
template <int Bits>
struct Slice {
  static constexpr int kRunWords = IntegerTiles::run_words(Bits);

  uint32_t planes[2][kDepth * Bits / 32];
  float pairs[2 * kDepth / kRun];  // each group's scale and offset

  void read(const Weight& block, Index row, Index column, Index depth) {
    constexpr uint32_t kMask = Bits == 4 ? 0x0f0f0f0f : 0x00ff00ff;
    const float* words = reinterpret_cast<const float*>(block.row(row) + column * Bits / 8);
    for (Index i = 0, count = depth * Bits / 32; i < count; i += kLanes) {
      const Words both = Words(load(words + i, count - i)), even = both & kMask, odd = both >> Bits & kMask;
      std::memcpy(planes[0] + i, &even, sizeof even);
      std::memcpy(planes[1] + i, &odd, sizeof odd);
    }
    block.widen_pairs(row, column, depth, pairs);
  }
};
static_assert(sizeof(Slice<8>) * IntegerTiles::kRows == sizeof(float) * IntegerTiles::kScratchFloats);

// Adds the products of kTileRows slices to `out`. A group has 2^shift runs.
template <int Bits, int Vecs>
void multiply_tile(const Slice<Bits>* rows, const Line* lines, Index runs, int shift, Line* out) {
  constexpr int kRunWords = Slice<Bits>::kRunWords;
  using Factors = std::conditional_t<Bits == 4, Bytes, Words>;
  for (Index run = 0; run < runs; ++run, lines += kRunWords + 2) {
    std::conditional_t<Bits == 4, ByteSums, Ints> sums[kTileRows][Vecs] = {};
    UNROLL for (int k = 0; k < kRunWords; ++k) {
      Factors inputs[Vecs];
      UNROLL for (int v = 0; v < Vecs; ++v) {
        inputs[v] = Factors(lines[k].vecs[v]);
        keep_order(inputs[v]);
      }
      UNROLL for (int r = 0; r < kTileRows; ++r) {
        const Factors codes = Factors(rows[r].planes[k % 2][run * kRunWords / 2 + k / 2] + Words{});
        UNROLL for (int v = 0; v < Vecs; ++v) {
          sums[r][v] = add_products(sums[r][v], codes, inputs[v]);
          keep_order(sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < kTileRows; ++r) {
      const float* pair = rows[r].pairs + 2 * (run >> shift);
      const Vec scale = splat(pair[0]), offset = splat(pair[1]);
      UNROLL for (int v = 0; v < Vecs; ++v) {
        const Vec total = out[r].vecs[v] + offset * lines[kRunWords + 1].vecs[v];
        out[r].vecs[v] = total + to_floats(sums[r][v]) * lines[kRunWords].vecs[v] * scale;
      }
    }
  }
}

template <int Bits>
void pack_as(const float* const* tokens, Index count, Index width, Line* panel, Index vec) {
  constexpr int kRunWords = Slice<Bits>::kRunWords, kPerWord = 32 / Bits;
  for (Index first = 0; first < width; first += kRun, panel += kRunWords + 2) {
    Vec columns[kRun / kLanes][kLanes] = {};
    for (Index part = 0; part < kRun / kLanes; ++part) {
      const Index at = least(first + part * kLanes, width);
      for (Index lane = 0; lane < count; ++lane) columns[part][lane] = load(tokens[lane] + at, width - at);
      transpose(columns[part]);
    }
    // `store_rounded` joins the even and the odd inputs of each word of codes, as the planes do.
    Vec dealt[kRun / kPerWord][kPerWord], words[kRunWords];
    std::memcpy(dealt, columns, sizeof dealt);
    const auto [unit, total] = store_rounded<2 * Bits>(dealt, reinterpret_cast<float*>(words));
    UNROLL for (int k = 0; k < kRunWords; ++k)
      panel[k].vecs[vec] = words[k];
    panel[kRunWords].vecs[vec] = unit, panel[kRunWords + 1].vecs[vec] = total;
  }
}

template <int Bits>
void multiply_as(const Weight& block, const Panels& panels, Index lines, float* scratch, Line* sums) {
  constexpr Index kRows = IntegerTiles::kRows;
  Slice<Bits>* slices = reinterpret_cast<Slice<Bits>*>(scratch);
  const Index rows = round_up(block.rows, kTileRows), width = round_up(block.width, kRun);
  const int shift = block.group_shift() - __builtin_ctz(kRun);
  Lookahead fetch(block, ceil_div(width, kDepth) * panels.count() * rows / kTileRows);
  std::memset(static_cast<void*>(sums), 0, panels.count() * kRows * sizeof(Line));
  for (Index column = 0; column < width; column += kDepth) {
    const Index depth = least(kDepth, width - column);
    for (Index row = 0; row < rows; ++row) slices[row].read(block, least(row, block.rows - 1), column, depth);
    for (Index panel = 0; panel < panels.count(); ++panel) {
      const Line* inputs = panels.lines + panel * lines + column / kRun * (Slice<Bits>::kRunWords + 2);
      for (Index row = 0; row < rows; row += kTileRows) {
        fetch();
        with_constant<kPanelVecs>(panels.vecs(panel), [&](auto vecs) {
          multiply_tile<Bits, vecs>(slices + row, inputs, depth / kRun, shift, sums + panel * kRows + row);
        });
      }
    }
  }
}

}  // namespace

void IntegerTiles::pack(const float* const* tokens, Index count, Line* panel, Index vec) const {
  (bits_ == 4 ? pack_as<4> : pack_as<8>)(tokens, count, width_, panel, vec);
}

void IntegerTiles::multiply(const Weight& block, const Panels& panels, float* scratch, Line* sums) const {
  (bits_ == 4 ? multiply_as<4> : multiply_as<8>)(block, panels, lines(), scratch, sums);
}

}  // namespace fastdecode
