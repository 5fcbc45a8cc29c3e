#include "tiles.h"

namespace fastdecode {

void FloatTiles::multiply(const Weight& block, const Panels& panels, float* scratch, Line* sums) const {
  const Index rows = block.rows, slices = ceil_div(lines(), kDepth);
  const Index slice = round_up(ceil_div(lines(), slices), kPackedColumns);
  const bool in_place = pairs_ || block.dtype == Dtype::f32;
  Lookahead fetch(block, slices * panels.count() * ceil_div(rows, kTileRows));
  for (Index k = 0; k < lines(); k += slice) {
    const Index depth = least(slice, lines() - k);
    for (Index row = 0; !in_place && row < rows; ++row) block.widen(row, k, depth, scratch + row * depth);
    const char* words = in_place ? block.row(0) + 4 * k : reinterpret_cast<const char*>(scratch);
    const Index stride = in_place ? block.row_bytes / 4 : depth;
    for (Index panel = 0; panel < panels.count(); ++panel) {
      for (Index row = 0; row < rows; row += kTileRows) {
        fetch();
        multiply_panel({words + 4 * row * stride, least(kTileRows, rows - row), stride, 1},
                       panels.lines + panel * lines() + k, depth, panels.vecs(panel), pairs_, k > 0,
                       sums + panel * kRows + row);
      }
    }
  }
}

}  // namespace fastdecode
