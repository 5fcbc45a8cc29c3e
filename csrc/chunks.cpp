#include "chunks.h"

namespace fastdecode {
namespace {

// Less than this of a token counts as nothing. Subnormal products would stall some CPUs.
constexpr float kFaintest = 1e-24f;
constexpr Index kTaskStateBytes = 1 << 18;  // they stay in the L2 cache

// How much is left at each token of the state before the chunk, and of each token so far.
struct Fading {
  float of_state[kChunk];
  float of_token[kChunk][kChunkLanes];

  explicit Fading(const Chunk& chunk) {
    Vec left[kChunkLanes / kLanes] = {};
    float state = 1;
    for (int32_t t = 0; t < chunk.count; ++t) {
      state *= chunk.decays[t];
      of_state[t] = state = state < kFaintest ? 0 : state;
      UNROLL for (int32_t v = 0; v < kChunkLanes / kLanes; ++v) {
        const Vec faded = left[v] * chunk.decays[t];
        left[v] = lane_numbers() + v * kLanes == t ? splat(1) : faded < kFaintest ? Vec{} : faded;
        store(of_token[t] + v * kLanes, left[v]);
      }
    }
  }

  void weigh(const float* products, Index count, float (&to)[kChunk][kChunkLanes]) const {
    for (int32_t t = 0; t < count; ++t) {
      UNROLL for (int32_t i = 0; i < kChunkLanes; i += kLanes) {
        const Vec weighed = load(products + t * kChunkLanes + i) * load(of_token[t] + i);
        store(to[t] + i, lane_numbers() + i <= t ? weighed : Vec{});
      }
    }
  }
};

INLINE void scale(Line& line, float factor) {
  UNROLL for (int v = 0; v < kPanelVecs; ++v)
    line.vecs[v] *= factor;
}

INLINE void add(Line& line, const Line& other, float factor) {
  UNROLL for (int v = 0; v < kPanelVecs; ++v)
    line.vecs[v] += factor * other.vecs[v];
}

INLINE Line load_line(const float* from, Index count) {
  Line line;
  UNROLL for (int v = 0; v < kPanelVecs; ++v)
    line.vecs[v] =
        count >= kPanelLanes ? load(from + v * kLanes) : load(from + least(v * kLanes, count), count - v * kLanes);
  return line;
}

INLINE void store_line(float* to, const Line& line, Index count) {
  UNROLL for (int v = 0; v < kPanelVecs; ++v) {
    if (count >= kPanelLanes) {
      store(to + v * kLanes, line.vecs[v]);
    } else {
      store(to + least(v * kLanes, count), line.vecs[v], count - v * kLanes);
    }
  }
}

}  // namespace

Chunks::Chunks(const Layer& layer, Team& team)
    : op_(layer),
      usable_(layer.groups && layer.values.size[1] >= kFewestChunked),
      heads_(layer.out.size[2]),
      value_dim_(layer.values.size[3]),
      stride_(round_up(layer.key_dim, kLanes)),
      state_rows_(round_up(stride_, kTileRows)),
      state_lines_(ceil_div(value_dim_, kPanelLanes) * state_rows_),
      together_(most(1, least(kTaskStateBytes / (4 * stride_ * value_dim_), heads_ / (4 * team.threads())))),
      shared_(team.shared<float>(
          usable_ * (layer.values.size[0] * layer.values.size[1] / kChunk + count_rows(layer.values, layer.starts)) *
          layer.groups * shared_floats())),
      states_(team.local<Line>(usable_ * together_ * state_lines_)),
      packed_keys_(team.local<Line>(usable_ * layer.key_dim)),
      updates_(team.local<Line>(usable_ * (2 * kChunk + kTileRows))) {}

Chunks::Row Chunks::find_row(Index number) const {
  const Span span = find_span(op_.values, op_.starts, op_.counts, number);
  const auto [slot, count] = find_place(op_.state, op_.counts, op_.slots, number, span.tokens);
  return {number, slot, span.batch, span.first, serves(count) ? count : 0};
}

// A row's chunks are numbered from its first token's place, with one to spare for each row before it.
Chunks::Shared Chunks::shared_of(const Row& row, Index group, Index done) const {
  const Index number = (row.batch * op_.values.size[1] + row.first) / kChunk + row.number + done / kChunk;
  float* queries = shared_ + (number * op_.groups + group) * shared_floats();
  float* products = queries + 2 * kChunk * stride_;
  return {queries, queries + kChunk * stride_, products, products + kChunk * kChunkLanes};
}

void Chunks::compare(const Shared& shared, Index count) const {
  const float* keys[kChunk];
  for (Index t = 0; t < count; ++t) keys[t] = shared.keys + t * stride_;
  for (Index first = 0; first < count; first += kPanelLanes) {
    const Index vecs = ceil_div(least(kPanelLanes, count - first), kLanes);
    for (Index v = 0, at = first; v < vecs; ++v, at += kLanes)
      pack_panel(keys + at, least(kLanes, count - at), op_.key_dim, false, packed_keys_, v);
    const auto multiply = [&](const float* vectors, float* to) {  // only the tokens from `first` on see these keys
      Line products[kChunk];
      multiply_panel({vectors + first * stride_, count - first, stride_, 1}, packed_keys_, op_.key_dim, vecs, false,
                     false, products);
      for (Index t = first; t < count; ++t)
        std::memcpy(to + t * kChunkLanes + first, products + t - first, vecs * sizeof(Vec));
    };
    multiply(shared.queries, shared.query_products);
    if (op_.corrects) multiply(shared.keys, shared.key_products);
  }
}

// Calls body(offset, stride, rows, columns, cell) for each square of kLanes² cells, in the order in which they are
// stored. The first four say where it lies in the stored state, and cell(i) is its i-th vector in the thread's copy.
template <class Body>
void Chunks::each_square(const Row& row, Index head, Line* state, Body&& body) const {
  const Index rows = op_.state.size[2], columns = op_.state.size[3], first = op_.state.offset(row.slot, head);
  for (Index top = 0; top < rows; top += kLanes) {
    for (Index left = 0; left < columns; left += kLanes) {
      const Index key = op_.corrects ? top : left, value = op_.corrects ? left : top;
      Line* lines = state + value / kPanelLanes * state_rows_ + key;
      body(first + top * columns + left, columns, least(kLanes, rows - top), columns - left,
           [&](Index i) -> Vec& { return lines[i].vecs[value % kPanelLanes / kLanes]; });
    }
  }
}

void Chunks::load_state(const Row& row, Index head, Line* state) const {
  std::memset(static_cast<void*>(state), 0, state_lines_ * sizeof(Line));
  std::memset(static_cast<void*>(updates_), 0, (2 * kChunk + kTileRows) * sizeof(Line));  // all lanes get scaled
  const Index bytes = op_.state.dtype == Dtype::f32 ? 4 : 2;
  each_square(row, head, state, [&](Index offset, Index stride, Index rows, Index columns, auto&& cell) {
    Vec square[kLanes] = {};
    for (Index i = 0; i < rows; ++i) {
      prefetch(op_.state.data, (offset + (i + kLanes) * stride) * bytes);
      square[i] = load(op_.state, offset + i * stride, columns);
    }
    if (!op_.corrects) transpose(square);
    for (Index i = 0; i < kLanes; ++i) cell(i) = square[i];
  });
}

void Chunks::store_state(const Row& row, Index head, Line* state) const {
  each_square(row, head, state, [&](Index offset, Index stride, Index rows, Index columns, auto&& cell) {
    Vec square[kLanes];
    for (Index i = 0; i < kLanes; ++i) square[i] = cell(i);
    if (!op_.corrects) transpose(square);
    for (Index i = 0; i < rows; ++i) store(op_.state, offset + i * stride, square[i], columns);
  });
}

void Chunks::advance(const Shared& shared, const Chunk& chunk, Next next, Line* whole_state) const {
  const float* const first_values = op_.values.at<float>(chunk.batch, chunk.first, chunk.head);
  float* const first_results = op_.out.at<float>(chunk.batch, chunk.first, chunk.head);
  const Index value_stride = op_.values.stride[1], result_stride = op_.out.stride[1];
  const Index to_values = next.tokens * value_stride + next.heads * op_.values.stride[2];
  const Index to_results = next.tokens * result_stride + next.heads * op_.out.stride[2];
  const Index count = chunk.count;
  const Fading fading(chunk);
  float answering[kChunk][kChunkLanes], recalling[kChunk][kChunkLanes];
  fading.weigh(shared.query_products, count, answering);
  if (op_.corrects) fading.weigh(shared.key_products, count, recalling);

  const Index key_dim = op_.key_dim;
  const bool corrects = op_.corrects;
  Line *updates = updates_, *skipped = updates_ + kChunk, *results = skipped + kChunk;
  for (Index column = 0; column < value_dim_; column += kPanelLanes) {
    const Index left = value_dim_ - column, vecs = ceil_div(least(left, kPanelLanes), kLanes);
    Line* state = whole_state + column / kPanelLanes * state_rows_;
    const float* const skips = chunk.skips;
    const Line skip = skips ? load_line(skips + column, left) : Line{};
    if (corrects) multiply_panel({shared.keys, count, stride_, 1}, state, key_dim, vecs, false, false, updates);
    for (Index t = 0; t < count; ++t) {
      Line update = load_line(first_values + t * value_stride + column, left);
      UNROLL for (int v = 0; v < kPanelVecs; ++v)
        skipped[t].vecs[v] = skips ? update.vecs[v] * skip.vecs[v] : Vec{};
      if (corrects) add(update, updates[t], -fading.of_state[t]);
      for (Index s = 0; corrects && s < t; ++s) add(update, updates[s], -recalling[t][s]);
      scale(update, chunk.rates[t]);
      updates[t] = update;
    }

    for (Index top = 0; top < count; top += kTileRows) {
      const Index rows = least(kTileRows, count - top);
      multiply_panel({shared.queries + top * stride_, rows, stride_, 1}, state, key_dim, vecs, false, false, results);
      // The product takes only the tokens that all these rows see. A weight of 0 wouldn't hide a later token's NaN.
      multiply_panel({answering[top], rows, kChunkLanes, 1}, updates, top + 1, vecs, false, true, skipped + top);
      for (Index t = top; t < top + rows; ++t) {
        Line result = skipped[t];
        add(result, results[t - top], fading.of_state[t]);
        for (Index s = top + 1; s <= t; ++s) add(result, updates[s], answering[t][s]);
        store_line(first_results + t * result_stride + column, result, left);
      }
    }

    for (Index t = 0; t < count; ++t) scale(updates[t], fading.of_token[count - 1][t]);
    for (Index key = 0, fetched = 0; key < key_dim; key += kTileRows) {
      // A head's tokens lie far apart, so the hardware doesn't fetch the next chunk's.
      for (; fetched * key_dim < kChunk * least(key + kTileRows, key_dim); ++fetched) {
        for (Index i = column; i < column + vecs * kLanes; i += 16) {
          prefetch<2>(first_values, 4 * (to_values + fetched * value_stride + i));
          prefetch<2>(first_results, 4 * (to_results + fetched * result_stride + i));
        }
      }
      multiply_panel({shared.keys + key, least(kTileRows, key_dim - key), 1, stride_}, updates, count, vecs, false,
                     fading.of_state[count - 1], state + key);
    }
  }
}

}  // namespace fastdecode
