// A matrix times many vectors, which is bound by arithmetic: the projections and attention of prefill.
//
// The vectors are transposed into panels, one vector to a lane, and the matrix's elements are broadcast one at a time.
// So only the activations are rearranged, and the matrix is read in place.
#pragma once

#include "lookahead.h"
#include "products.h"

namespace fastdecode {

constexpr int kTileRows = 6;
constexpr int kPanelVecs = kRegisters / 8;  // with kTileRows, the accumulators fill 3/4 of the registers
constexpr Index kPanelLanes = kPanelVecs * kLanes;

// One element of every vector of a panel.
struct Line {
  Vec vecs[kPanelVecs];
};

// A panel's lines. Those of a few vectors may be shorter than a Line, so that they use the whole cache.
struct Lines {
  Lines(const Line* lines, Index vecs = kPanelVecs, Index first = 0)
      : start(reinterpret_cast<const Vec*>(lines) + first * vecs), vecs(vecs) {}

  const Vec* start;
  Index vecs;
};

// Each 32-bit word is a float or two bf16 numbers. Word `k` of row `r` is at r·row_stride + k·word_stride.
struct Matrix {
  const void* words;
  Index rows, row_stride, word_stride;
};

// Transposes up to kLanes vectors into one Vec of each of a panel's lines.
void pack_panel(const float* const* vectors, Index count, Index width, bool pairs, Line* panel, Index vec,
                Index line_vecs = kPanelVecs);

// out[r] = kept·out[r] + Σ matrix[r][k]·panel[k] over k < depth, in the first `vecs` Vecs of each line.
// If `kept` is 0, `out` is not read. It has room for the rows rounded up to kTileRows. `fetch` is called once for each
// kFetchWords words of the matrix.
void multiply_panel(const Matrix& matrix, Lines panel, Index depth, Index vecs, bool pairs, float kept, Line* out,
                    Lookahead* fetch = nullptr);
constexpr int kFetchWords = 4 * kTileRows;

// A row-major block as a Matrix: in place if it has the panel's element type, else converted into `scratch`.
Matrix as_words(Dtype dtype, const void* block, Index rows, Index stride, Index width, bool pairs, float* scratch);

}  // namespace fastdecode
