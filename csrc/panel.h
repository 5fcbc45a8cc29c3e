// A matrix times many vectors, where the time is arithmetic: prefill's projections and its attention.
//
// The vectors lie across the lanes, in panels, and the matrix's elements are broadcast one at a time. So it is the
// activations that get rearranged, and a matrix is read as it lies.
#pragma once

#include "simd.h"

namespace fastdecode {

constexpr int kTileRows = 6;
constexpr int kPanelVecs = kRegisters / 8;  // with kTileRows, this keeps three quarters of the registers summing
constexpr Index kPanelLanes = kPanelVecs * kLanes;

// One element of every vector of a panel.
struct Line {
  Vec vecs[kPanelVecs];
};

// 32-bit words, floats or pairs. Word `k` of row `r` is at r·row_stride + k·word_stride.
struct Matrix {
  const void* words;
  Index rows, row_stride, word_stride;
};

// Lays up to kLanes vectors into one Vec of each of a panel's lines.
void pack_panel(const float* const* vectors, Index count, Index width, bool pairs, Line* panel, Index vec);

// out[r] (+)= Σ matrix[r][k]·panel[k] over k < depth, in the first `vecs` Vecs of each line.
// `out` has room for the rows rounded up to kTileRows.
void multiply_panel(const Matrix& matrix, const Line* panel, Index depth, Index vecs, bool pairs, bool add, Line* out);

// A row-major block as a Matrix: in place if its words are what the panel holds, else widened into `scratch`.
Matrix as_words(Dtype dtype, const void* block, Index rows, Index stride, Index width, bool pairs, float* scratch);

}  // namespace fastdecode
