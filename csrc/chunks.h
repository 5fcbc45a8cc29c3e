// Mamba2 and the delta rule on a prompt, a chunk of tokens at a time, so that nearly all the work is matrix products.
//
// A head's state S is (key_dim, value_dim). With a decay a and a rate b for each token, both compute
//
//     S ← a·S;    u = b·(v − Sᵀk), or in Mamba2 just b·v;    S ← S + k·uᵀ;    result = Sᵀq.
//
// A chunk reads S as it was before the chunk, and adds its own tokens through the products of their queries and keys.
// Those are the same for all heads of a group. Decays are only ever multiplied, so none can overflow.
#pragma once

#include "panel.h"
#include "slots.h"
#include "team.h"

namespace fastdecode {

constexpr Index kChunk = 4 * kTileRows;  // tokens
constexpr Index kChunkLanes = 32;        // the same, in whole vectors
constexpr Index kFewestChunked = 16;     // fewer tokens don't pay for copying the state

// One head's tokens of a chunk.
struct Chunk {
  Index batch, first, head, count;  // `first` is among the tokens of the inputs
  float decays[kChunkLanes], rates[kChunkLanes];
  const float* skips;  // if given, each result also gets its token's values times these
};

class Chunks {
 public:
  struct Layer {
    const Tensor &out, &values;  // (batch, T, heads, value_dim)
    const Tensor &state, &counts, &slots, &starts;
    Index groups, key_dim;  // without groups, no row is served
    bool corrects;          // chooses the delta rule, whose state is stored as S. Mamba2's is transposed.
    bool commit;
  };

  Chunks(const Layer& layer, Team& team);

  bool serves(Index count) const { return usable_ && count >= kFewestChunked; }

  // Runs the rows that it serves. read(batch, token, group, query, key) writes those two vectors, gate(chunk) fills in
  // the decays, rates and skips, and finish(chunk) may change the results.
  template <class Read, class Gate, class Finish>
  void run(Team& team, Read&& read, Gate&& gate, Finish&& finish) const {
    const Index rows = usable_ * count_rows(op_.values, op_.starts), shares = team.threads();
    team.run(rows * op_.groups * shares, [&](Index task) {
      const Row row = find_row(task / shares / op_.groups);
      const Index group = task / shares % op_.groups;
      for (Index done = task % shares * kChunk; done < row.count; done += shares * kChunk) {
        const Shared shared = shared_of(row, group, done);
        const Index count = least(kChunk, row.count - done);
        for (Index t = 0; t < count; ++t)
          read(row.batch, row.first + done + t, group, shared.queries + t * stride_, shared.keys + t * stride_);
        compare(shared, count);
      }
    });
    // A task takes neighbouring heads through each chunk in turn, since they read the same cache lines and pages.
    const Index bundles = ceil_div(heads_, together_);
    team.run(rows * bundles, [&](Index task) {
      const Row row = find_row(task / bundles);
      const Index first = task % bundles * together_, end = least(heads_, first + together_);
      for (Index done = 0; done < row.count; done += kChunk) {
        for (Index head = first; head < end; ++head) {
          Line* state = states_ + (head - first) * state_lines_;
          if (!done) load_state(row, head, state);
          Chunk chunk{row.batch, row.first + done, head, least(kChunk, row.count - done), {}, {}, nullptr};
          gate(chunk);
          const Next next = head + 1 < end ? Next{0, 1} : Next{kChunk, first - head};
          advance(shared_of(row, head / (heads_ / op_.groups), done), chunk, next, state);
          finish(chunk);
          if (op_.commit && done + kChunk >= row.count) store_state(row, head, state);
        }
      }
    });
  }

 private:
  struct Row {
    Index number, slot, batch, first;
    Index count;  // 0 if it isn't served
  };
  // What the heads of a group share: a vector for each token, and each one's products with all keys of the chunk.
  struct Shared {
    float *queries, *keys, *query_products, *key_products;
  };
  // How far the task's next chunk is from this one.
  struct Next {
    Index tokens, heads;
  };

  Row find_row(Index number) const;
  Index shared_floats() const { return 2 * kChunk * (stride_ + kChunkLanes); }
  Shared shared_of(const Row& row, Index group, Index done) const;
  void compare(const Shared& shared, Index count) const;
  template <class Body>
  void each_square(const Row& row, Index head, Line* state, Body&& body) const;
  void load_state(const Row& row, Index head, Line* state) const;
  void store_state(const Row& row, Index head, Line* state) const;
  void advance(const Shared& shared, const Chunk& chunk, Next next, Line* state) const;

  const Layer op_;
  const bool usable_;
  const Index heads_, value_dim_, stride_;
  const Index state_rows_,
      state_lines_;       // a thread's copy of a state has `state_rows_` lines for each panel of columns
  const Index together_;  // heads in a task
  float* const shared_;
  Line* const states_;
  Line* const packed_keys_;
  Line* const updates_;
};

}  // namespace fastdecode
