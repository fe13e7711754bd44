// The products of tree attention. A panel holds kPanel vectors, one in each lane, as [dimension][kPanel]. The vectors
// that it meets are read a block at a time, and their scores are [vector of the block][kPanel].
#pragma once

#include "pack.h"
#include "parallel.h"
#include "simd.h"

namespace {

constexpr int kBlock = 48;
constexpr int kProductRows = kLanes == 16 ? 8 : 6;  // each takes two sums and, in `dot_products`, a pointer

// The vector where it lies if it is fp32, or else a copy in `spare`.
INLINE const float* widened(Pointer vector, int64_t size, float* spare) {
  if (!vector.bf16) return vector.floats();
  convert(vector, spare, size);
  return spare;
}

// Fills the first `count` lanes from vector(lane), and the others with zeros.
template <class Vector>
void load_panel(Vector vector, int64_t count, int64_t size, float* panel) {
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    Pointer from[kLanes];
    for (int i = 0; i < kLanes; ++i) from[i] = lane + i < count ? vector(lane + i) : Pointer{};
    for_vectors(size, [&](int64_t d, int width) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = from[i].address ? load(from[i] + d, width) : Vec{};
      transpose(square);
      for (int i = 0; i < width; ++i) store(panel + (d + i) * kPanel + lane, square[i]);
    });
  }
}

template <class Vector>
void store_panel(Vector vector, int64_t count, int64_t size, const float* panel) {
  for (int lane = 0; lane < count; lane += kLanes) {
    Pointer to[kLanes];
    for (int i = 0; i < kLanes; ++i) to[i] = lane + i < count ? vector(lane + i) : Pointer{};
    for_vectors(size, [&](int64_t d, int width) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = i < width ? load(panel + (d + i) * kPanel + lane) : Vec{};
      transpose(square);
      for (int i = 0; i < kLanes && to[i].address; ++i) store(to[i] + d, square[i], width);
    });
  }
}

// out[row] = the sum over i < depth of left(row, i) * right[i], for rows of kPanel floats.
template <bool Accumulate, int Height = kProductRows, class Left>
INLINE void multiply_rows(Left left, Range rows, int64_t depth, const float* right, float* out) {
  for (; rows.size() >= Height; rows.begin += Height) {
    Vec sums[Height][2];
    UNROLL for (int r = 0; r < Height; ++r) sums[r][0] = sums[r][1] = Vec{};
    for (int64_t i = 0; i < depth; ++i) {
      const Vec b[2] = {load(right + i * kPanel), load(right + i * kPanel + kLanes)};
      UNROLL for (int r = 0; r < Height; ++r)
        UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = fma(splat(left(rows.begin + r, i)), b[v], sums[r][v]);
    }
    UNROLL for (int r = 0; r < Height; ++r)
      UNROLL for (int v = 0; v < 2; ++v) {
        float* to = out + (rows.begin + r) * kPanel + v * kLanes;
        store(to, Accumulate ? load(to) + sums[r][v] : sums[r][v]);
      }
  }
  if constexpr (Height > 1) multiply_rows<Accumulate, Height / 2>(left, rows, depth, right, out);
}

// dots[j] = vectors[j] @ panel
void dot_products(const float* const* vectors, int64_t count, int64_t size, const float* panel, float* dots) {
  multiply_rows<false>([=](int64_t j, int64_t d) { return vectors[j][d]; }, {0, count}, size, panel, dots);
}

// panel += vectors.T @ weights
void add_weighted(const float* const* vectors, int64_t count, int64_t size, const float* weights, float* panel) {
  multiply_rows<true>([=](int64_t d, int64_t j) { return vectors[j][d]; }, {0, size}, count, weights, panel);
}

void scale_lanes(float* panel, int64_t size, Vec factors) {
  for (int64_t d = 0; d < size; ++d) store(panel + d * kPanel, load(panel + d * kPanel) * factors);
}

}  // namespace
