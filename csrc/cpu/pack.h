// Copies GEMM operands into the order in which the tile kernel reads them. The copies are made of 32-bit words: an
// fp32 number, or a pair of bf16 numbers that are neighbours in depth, the first in the low half.
#pragma once

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace {

constexpr int kPanel = 2 * kLanes;  // columns
constexpr int kMaxWords = 384;      // of depth in one block

constexpr int64_t words(int64_t depth, bool pairs) { return pairs ? (depth + 1) / 2 : depth; }

// The blocks depend on the depth alone, which fixes the order of each sum whatever the other sizes and the threads.
struct DepthBlocks {
  int64_t depth, step;

  DepthBlocks(int64_t depth, bool pairs)
      : depth(depth), step(round_up(ceil_div(depth, ceil_div(words(depth, pairs), kMaxWords)), 2 * kLineFloats)) {}

  int64_t count() const { return ceil_div(depth, step); }
  Range operator[](int64_t index) const { return {index * step, std::min((index + 1) * step, depth)}; }
};

// read(line, offset, count) gives a vector of a line's words. The copy may write zeros up to the next whole vector of
// each row of `to`.
template <class Read>
INLINE void copy_lines(int64_t lines, int64_t length, Read read, bool transposed, float* to, int64_t stride) {
  if (!transposed) {
    for (int64_t i = 0; i < lines; ++i)
      for_vectors(length, [&](int64_t j, int count) { store(to + i * stride + j, read(i, j, count)); });
    return;
  }
  for (int64_t i = 0; i < lines; i += kLanes)
    for_vectors(length, [&](int64_t j, int count) {
      Vec square[kLanes];
      UNROLL for (int n = 0; n < kLanes; ++n) square[n] = i + n < lines ? read(i + n, j, count) : Vec{};
      transpose(square);
      UNROLL for (int n = 0; n < kLanes; ++n)
        if (n < count) store(to + (j + n) * stride + i, square[n]);
    });
}

// `from` is [rows, depth], with dense rows or dense columns. `to` gets [rows][words], or [words][rows] if `by_depth`.
void copy(const Matrix from, bool pairs, bool by_depth, float* to, int64_t stride) {
  const Matrix lines = from.col_stride == 1 ? from : from.transposed();
  const bool transposed = (from.col_stride == 1) == by_depth;
  const auto single = [=](int64_t i, int64_t j, int count) { return load(lines.at(i, 0) + j, count); };
  const auto along = [=](int64_t i, int64_t j, int) { return load_pairs(lines.at(i, 0) + 2 * j, lines.cols - 2 * j); };
  const auto across = [=](int64_t i, int64_t j, int count) {
    const Vec first = single(2 * i, j, count), second = 2 * i + 1 < lines.rows ? single(2 * i + 1, j, count) : Vec{};
    return lines.data.bf16 ? paired(first, second) : paired(rounded(first), rounded(second));
  };
  if (!pairs) copy_lines(lines.rows, lines.cols, single, transposed, to, stride);
  else if (from.col_stride == 1) copy_lines(lines.rows, words(lines.cols, true), along, transposed, to, stride);
  else copy_lines(words(lines.rows, true), lines.cols, across, transposed, to, stride);
}

// Columns [depth, at most kPanel] of a right operand, as [words][one or two vectors].
struct Panel {
  float* data;
  int64_t words, vectors;
  bool pairs;

  Panel(float* data, int64_t depth, int64_t cols, bool pairs)
      : data(data), words(::words(depth, pairs)), vectors(cols > kLanes ? 2 : 1), pairs(pairs) {}

  int64_t floats() const { return words * vectors * kLanes; }
  void fill(Matrix from) const { copy(from.transposed(), pairs, true, data, vectors * kLanes); }
};

Range stored_panels(const Packed& b) { return {b.first / kPanel, ceil_div(b.cols, kPanel)}; }

Panel panel_at(const Packed& b, Range depth, int64_t index) {
  Panel panel(b.data, depth.size(), b.cols - index * kPanel, b.bf16);
  panel.data += (index - stored_panels(b).begin) * words(b.depth, b.bf16) * kPanel;
  panel.data += words(depth.begin, b.bf16) * panel.vectors * kLanes;
  return panel;
}

int64_t packed_floats(const Packed& b) { return words(b.depth, b.bf16) * stored_panels(b).size() * kPanel; }

// `from` holds the columns from b.first on.
void pack(Matrix from, const Packed& b, int threads) {
  const Range panels = stored_panels(b);
  parallel_for(panels.size(), threads_for(packed_floats(b) / kLanes, threads), [&](int64_t index, int) {
    const int64_t left = index * kPanel, width = std::min<int64_t>(kPanel, from.cols - left);
    panel_at(b, {0, b.depth}, panels.begin + index).fill(from.block(0, left, b.depth, width));
  });
}

}  // namespace
