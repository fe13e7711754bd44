// Draws a token a row by inverting the cumulative distribution in vocabulary order.
#pragma once

#include <cmath>

#include "kernels.h"
#include "memory.h"
#include "parallel.h"
#include "simd.h"

namespace {

constexpr int64_t kChunk = 256;  // weights add up in fp32 within a chunk, and in fp64 from one to the next

// Fills `capped` to a whole number of chunks, and returns its largest value.
float cap_row(const float* logits, int64_t size, float softcap, float* capped) {
  Vec tops = splat(-kInfinity);
  for_vectors(size, [&](int64_t i, int count) {
    const Vec raw = load(logits + i, count);  // a logit of -inf forbids its token, under a cap too
    const Vec z = lanes_below(count) & (raw != splat(-kInfinity)) ? soft_capped(raw, softcap) : splat(-kInfinity);
    store(capped + i, z);
    tops = max(tops, z);
  });
  for (int64_t i = size; i < round_up(size, kChunk); ++i) capped[i] = -kInfinity;
  return max_lanes(tops);
}

// The first weight that takes the running sum past `target`, which is left as the distance into it. Where rounding
// leaves none, the last that is not zero.
int64_t find(const float* weights, int64_t size, double& target) {
  int64_t last = 0;
  for (int64_t i = 0; i < size; ++i) {
    if (weights[i] == 0) continue;
    if (target < weights[i]) return i;
    target -= weights[i];
    last = i;
  }
  target = kInfinity;
  return last;
}

void sample_row(const Sampling& in, int64_t row, float* capped) {
  const int64_t size = in.logits.cols, chunks = ceil_div(size, kChunk);
  const float top = cap_row(in.logits.at(row, 0), size, in.softcap, capped);
  const bool greedy = in.temperatures[row] == 0;
  const float temperature = greedy ? 1 : in.temperatures[row];
  const auto weights_at = [&](int64_t i) { return exp_nonpositive((load(capped + i) - top) / temperature); };

  float* const chunk_weights = capped + chunks * kChunk;
  double total = 0;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    Vec sums{};
    for (int64_t i = 0; i < kChunk; i += kLanes) sums += weights_at(chunk * kChunk + i);
    total += chunk_weights[chunk] = sum_lanes(sums);
  }

  int64_t token = 0;
  if (greedy || total != total) {
    // The cap can round two logits to one value, so the largest is sought among the raw ones.
    const float* logits = in.logits.at(row, 0);
    for (int64_t i = 1; i < size; ++i)
      if (capped[i] == top && !(logits[i] <= logits[token])) token = i;
  } else {
    double target = in.uniform[row] * total;
    const int64_t start = find(chunk_weights, chunks, target) * kChunk;
    float weights[kChunk];
    for (int64_t i = 0; i < kChunk; i += kLanes) store(weights + i, weights_at(start + i));
    token = start + find(weights, kChunk, target);
  }
  in.tokens[row] = token;
  in.logp[row] = (double{capped[token]} - top) / temperature - std::log(total);
}

void sample(const Sampling& in, int threads) {
  const int64_t chunks = ceil_div(in.logits.cols, kChunk), own_floats = round_up(chunks * (kChunk + 1), kLineFloats);
  threads = threads_for(in.logits.rows * in.logits.cols, threads);
  float* const memory = scratch(threads * own_floats);
  parallel_for(in.logits.rows, threads,
               [&](int64_t row, int thread) { sample_row(in, row, memory + thread * own_floats); });
}

}  // namespace
