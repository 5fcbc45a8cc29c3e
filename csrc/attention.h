// The arguments of the attention op, and what its two ways of attending share.
#pragma once

#include "functions.h"
#include "norm.h"
#include "team.h"

namespace fastdecode {

struct Attention {
  Attention(const Call& call, Team& team);

  const Tensor &out, &q, &k, &v, &keys, &values, &lengths, &counts, &rotation, &key_bias;
  const Index batch, tokens, kv_heads, group, head_dim, capacity, window, key_bytes;
  const float scale, cap;
  const Norm q_norm, k_norm;
  // (batch, kv_heads, tokens, head_dim) in the cache's dtype. New tokens wait here until every query has been
  // answered, since in a ring they replace keys that earlier queries still see.
  char *const new_keys, *const new_values;

  Index length(Index row) const { return most(0, *lengths.at<int32_t>(row)); }
  Index count(Index row) const { return real_tokens(counts, row, tokens); }
  Index staged_at(Index row, Index head, Index token) const {
    return ((row * kv_heads + head) * tokens + token) * key_bytes;
  }
  Index cached_at(Index row, Index head, Index slot) const {
    return ((row * kv_heads + head) * capacity + slot) * key_bytes;
  }

  float bias(Index head, Index member, Index position) const {
    return *key_bias.at<float>(head * group + member, least(position, key_bias.size[1] - 1));
  }

  // Normalises a head if there is a weight for that, rotates it, and multiplies it by `factor`.
  float* prepare(const float* from, const Norm& norm, Index row, Index token, float factor, float* to) const;
  float* query(Index row, Index token, Index head, Index member, float* to) const {
    return prepare(q.at<float>(row, token, head, member), q_norm, row, token, scale, to);
  }

  // Calls body(position, count, keys, values) on runs of at most `limit` adjacent keys, from `first` to `end`.
  template <class Body>
  void each_run(Index row, Index head, Index first, Index end, Index limit, Body&& body) const {
    const Index cached = length(row);
    for (Index position = first, run; position < end; position += run) {
      run = least(limit, end - position);
      if (position < cached) {
        const Index slot = position % capacity, at = cached_at(row, head, slot);
        run = least(run, least(cached - position, capacity - slot));
        body(position, run, keys.data + at, values.data + at);
      } else {
        const Index at = staged_at(row, head, position - cached);
        body(position, run, new_keys + at, new_values + at);
      }
    }
  }
};

void attend_few(const Attention& op, Team& team);
void attend_many(const Attention& op, Team& team);

}  // namespace fastdecode
