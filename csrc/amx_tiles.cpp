// AMX has eight registers of 16 × 16 words. Here 0 to 3 hold the sums of 32 rows and 32 tokens, 4 and 5 hold 32 columns
// of those rows, and 6 and 7 the same columns of the tokens. A panel of bf16 pairs is already in the order they need.
#if defined(__AMX_BF16__)
#include "products.h"
#include "tiles.h"

namespace fastdecode {
namespace {

constexpr Index kStep = 2 * kLanes;  // columns
constexpr Index kGrain = AmxTiles::kGrain, kDepth = AmxTiles::kDepth;

constexpr struct alignas(64) {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
} kShapes;

// kStep columns of kGrain rows, in bf16.
struct Step {
  Vec rows[kGrain];
};

// A code picks one of its group's sixteen values.
INLINE void look_up_row(const Weight& block, Index row, Index column, Index depth, float* spare, Vec* to) {
  const char* codes = block.row(row) + column / 2;
  block.widen_pairs(row, column, depth, spare);
  for (Index i = 0; i < depth; i += kStep, to += kGrain) {
    const float* pair = spare + 2 * (i >> block.group_shift());
    const Vec values = to_floats(lane_numbers()) * pair[0] + pair[1];
    const Ints bytes = load_bytes(codes + i / 2);
    *to = Vec(look_up_halves(Halves(to_pairs(values, values)), Halves(bytes | bytes << 12)));
  }
}

// Writes `depth` columns of one row into `steps`. Past the width they are zeros, or finite if the weight is packed.
INLINE void read_row(const Weight& block, Index row, Index column, Index depth, float* spare, Step* steps) {
  Vec* to = steps->rows + row;
  if (is_affine(block.packing) && code_bits(block.packing) == 4)
    return look_up_row(block, row, column, depth, spare, to);
  Index i = 0;
  if (block.dtype == Dtype::bf16) {
    for (const char* from = block.row(row) + 2 * column; i + kStep <= depth; i += kStep, to += kGrain)
      *to = read<Vec>(from + 2 * i);
  }
  if (i < depth) block.widen(row, column + i, depth - i, spare);
  for (; i < depth; i += kStep, to += kGrain, spare += kStep)
    *to = to_pairs(load(spare, depth - i), load(spare + kLanes, depth - i - kLanes));
}

// Fetches a slice of up to kGrain rows into the cache, a few lines at a call.
class SliceFetcher {
 public:
  SliceFetcher(const Weight& block, Index row, Index column, Index calls)
      : row_(block.row(row) + block.bytes_of(column)),
        stride_(block.row_bytes),
        bytes_(block.bytes_of(least(kDepth, block.width - column))),
        share_(ceil_div(kGrain * ceil_div(bytes_, 64), calls)) {}

  INLINE void operator()() {
    for (Index i = 0; i < share_; ++i) {
      prefetch<2>(row_, start_ + at_);
      if ((at_ += 64) >= bytes_) at_ = 0, start_ += stride_;
    }
  }

 private:
  const char* row_;
  Index stride_, bytes_, share_, start_ = 0, at_ = 0;
};

// Multiplies `count` steps by two Vecs of tokens, from `vec` on.
INLINE void multiply_steps(const Step* steps, Index count, const Line* lines, Index vec, bool add, Line* sums,
                           SliceFetcher& fetch) {
  constexpr Index kLine = sizeof(Line);
  Vec *upper = sums[0].vecs + vec, *lower = sums[kLanes].vecs + vec;
  if (add) {
    _tile_loadd(0, upper, kLine);
    _tile_loadd(1, upper + 1, kLine);
    _tile_loadd(2, lower, kLine);
    _tile_loadd(3, lower + 1, kLine);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (const Step* step = steps; step < steps + count; ++step, lines += kLanes) {
    _tile_loadd(4, step->rows, sizeof(Vec));
    _tile_stream_loadd(6, lines->vecs + vec, kLine);
    _tile_dpbf16ps(0, 4, 6);
    _tile_stream_loadd(7, lines->vecs + vec + 1, kLine);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, step->rows + kLanes, sizeof(Vec));
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
    fetch();
  }
  _tile_stored(0, upper, kLine);
  _tile_stored(1, upper + 1, kLine);
  _tile_stored(2, lower, kLine);
  _tile_stored(3, lower + 1, kLine);
}

// GCC doesn't know that loading a register of AMX reads memory.
INLINE void fence() { asm volatile("" ::: "memory"); }

}  // namespace

void AmxTiles::pack(const float* const* tokens, Index count, Line* panel, Index vec) const {
  pack_panel(tokens, count, width_, true, panel, vec);
  for (Index k = ceil_div(width_, 2); k < lines(); ++k) panel[k].vecs[vec] = Vec{};
}

// The last rows and the last Vec of tokens may be whatever the memory held: they reach only sums that nothing reads.
void AmxTiles::multiply(const Weight& block, const Panels& panels, float* scratch, Line* sums) const {
  Step* steps = reinterpret_cast<Step*>(scratch + kDepth);
  const Index passes = ceil_div(panels.tokens, 2 * kLanes);
  _tile_loadconfig(&kShapes);
  for (Index column = 0; column < width_; column += kDepth) {
    const Index depth = least(kDepth, width_ - column), count = ceil_div(depth, kStep);
    for (Index first = 0; first < block.rows; first += kGrain) {
      for (Index row = 0; row < least(kGrain, block.rows - first); ++row)
        read_row(block.slice(first, kGrain), row, column, depth, scratch, steps);
      const bool last_rows = first + kGrain >= block.rows, last_columns = column + depth == width_;
      const Index next_row = !last_rows ? first + kGrain : last_columns ? block.rows : 0;
      SliceFetcher fetch(block, next_row, !last_rows ? column : last_columns ? 0 : column + depth, passes * count);
      fence();
      for (Index vec = 0; vec < 2 * passes; vec += 2) {
        const Index panel = vec / kPanelVecs;
        multiply_steps(steps, count, panels.lines + panel * lines() + column / 2, vec % kPanelVecs, column > 0,
                       sums + panel * kRows + first, fetch);
      }
      fence();
    }
  }
  _tile_release();
}

}  // namespace fastdecode
#endif
