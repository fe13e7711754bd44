// The products of tree attention. A panel holds kPanel vectors, one in each lane, as [dimension][kPanel]. The vectors
// that it meets are read a block at a time, and their scores are [vector of the block][kPanel].
#pragma once

#include "pack.h"
#include "parallel.h"
#include "simd.h"

namespace {

constexpr int kBlock = 48;
constexpr int kProductRows = kLanes == 16 ? 8 : 6;  // each takes two sums and, in `dot_products`, a pointer

// Whether these vectors are multiplied as pairs of bf16. A panel that meets them in `dot_products` then holds pairs.
bool in_pairs(const Heads& x) { return kDotPairs && x.data.bf16 && x.size % 2 == 0; }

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

// A panel for `dot_products`, of vectors of x.
template <class Vector>
void load_operand(const Heads& x, Vector vector, int64_t count, float* panel) {
  if (in_pairs(x)) load_panel([&](int lane) { return Pointer(vector(lane).floats()); }, count, x.size / 2, panel);
  else load_panel(vector, count, x.size, panel);
}

// out[row] = the sum over i < depth of *left(row, i) * right[i], for rows of kPanel words.
template <bool Accumulate, bool Pairs, int Height = kProductRows, class Left>
INLINE void multiply_rows(Left left, Range rows, int64_t depth, const float* right, float* out) {
  for (; rows.size() >= Height; rows.begin += Height) {
    Vec sums[Height][2];
    UNROLL for (int r = 0; r < Height; ++r) sums[r][0] = sums[r][1] = Vec{};
    for (int64_t i = 0; i < depth; ++i) {
      const Vec b[2] = {load(right + i * kPanel), load(right + i * kPanel + kLanes)};
      UNROLL for (int r = 0; r < Height; ++r)
        UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = add_product<Pairs>(left(rows.begin + r, i), b[v], sums[r][v]);
    }
    UNROLL for (int r = 0; r < Height; ++r)
      UNROLL for (int v = 0; v < 2; ++v) {
        float* to = out + (rows.begin + r) * kPanel + v * kLanes;
        store(to, Accumulate ? load(to) + sums[r][v] : sums[r][v]);
      }
  }
  if constexpr (Height > 1) multiply_rows<Accumulate, Pairs, Height / 2>(left, rows, depth, right, out);
}

// Up to kBlock vectors like those of `heads`. `spare` has room for them in fp32.
struct Block {
  const Heads& heads;
  const Pointer* vectors;
  int64_t count;
  float* spare;

  // dots[j] = vectors[j] @ panel
  __attribute__((noinline)) void dot_products(const float* panel, float* dots) const {
    const float* rows[kBlock];
    for (int64_t j = 0; j < count; ++j) rows[j] = in_pairs(heads) ? vectors[j].floats() : widened(j);
    const auto left = [&](int64_t j, int64_t d) { return rows[j] + d; };
    if (in_pairs(heads)) multiply_rows<false, kDotPairs>(left, {0, count}, heads.size / 2, panel, dots);
    else multiply_rows<false, false>(left, {0, count}, heads.size, panel, dots);
  }

  // panel += vectors.T @ weights, which may be overwritten
  __attribute__((noinline)) void add_weighted(float* weights, float* panel) const {
    const float* rows[kBlock];
    const auto left = [&](int64_t d, int64_t j) { return rows[j] + d; };
    if (in_pairs(heads)) {
      for (int64_t j = 0; j < count; j += 2) rows[j / 2] = pair_up(j, weights);
      multiply_rows<true, kDotPairs>(left, {0, heads.size}, words(count, true), weights, panel);
    } else {
      for (int64_t j = 0; j < count; ++j) rows[j] = widened(j);
      multiply_rows<true, false>(left, {0, heads.size}, count, weights, panel);
    }
  }

 private:
  INLINE const float* widened(int64_t j) const {
    if (!heads.data.bf16) return vectors[j].floats();
    convert(vectors[j], spare + j * heads.size, heads.size);
    return spare + j * heads.size;
  }

  // Makes words of vectors j and j + 1, and of their rounded weights.
  INLINE const float* pair_up(int64_t j, float* weights) const {
    const bool alone = j + 1 == count;
    const Pointer first{vectors[j].address, true}, second{vectors[j + !alone].address, true};
    float* const to = spare + j / 2 * heads.size;
    for_vectors(heads.size, [=](int64_t d, int n) INLINED {
      store(to + d, paired(load(first + d, n), alone ? Vec{} : load(second + d, n)), n);
    });
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const float* from = weights + j * kPanel + lane;
      store(weights + j / 2 * kPanel + lane, paired(rounded(load(from)), alone ? Vec{} : rounded(load(from + kPanel))));
    }
    return to;
  }
};

void scale_lanes(float* panel, int64_t size, Vec factors) {
  for (int64_t d = 0; d < size; ++d) store(panel + d * kPanel, load(panel + d * kPanel) * factors);
}

}  // namespace
