// The inner loop of the matrix products: rows of the left operand times a panel of the right, summed in registers.
#pragma once

#include "kernels.h"
#include "pack.h"
#include "parallel.h"
#include "simd.h"

namespace {

constexpr int kTileRows = kLanes == 16 ? 12 : 6;  // two sums a row fill three quarters of the registers
constexpr int kStride = kMaxWords + kLineFloats;  // of copied rows: a constant costs the tile kernel no registers

// A block of the left operand, copied to words. Pairs need bf16 dot products, and a right operand of pairs.
struct Left {
  float* data;
  bool pairs;

  void fill(Matrix from) const { copy(from, pairs, false, data, kStride); }
  Left from_row(int64_t row) const { return {data + row * kStride, pairs}; }
};

// Where a panel's product goes, and what it is added to: nothing (null), a bias (stride 0) or earlier sums.
struct Target {
  Matrix out;
  const float* addend;
  int64_t addend_stride;

  static Target onto(Matrix out) { return {out, out.data.floats(), out.row_stride}; }
  Target block(Range rows, int64_t col) const {
    return {out.block(rows.begin, col, rows.size(), std::min<int64_t>(kPanel, out.cols - col)),
            addend ? addend + rows.begin * addend_stride + col : nullptr, addend_stride};
  }
};

// Memory that a tile prefetches as it goes.
struct Ahead {
  const char* start;
  int64_t step;  // bytes for each word of the panel's depth
};

struct Tile {
  const float *a, *panel;
  int64_t words;
  Target to;
  Ahead ahead;
};

// fp32 × fp32, fp32 × pairs that are widened in registers, or pairs × pairs.
enum class Product { fp32, widened, pairs };

__attribute__((noinline)) void finish_ragged(const Target to, const float* sums) {
  for (int64_t r = 0; r < to.out.rows; ++r)
    for_vectors(to.out.cols, [&](int64_t j, int count) {
      const Vec addend = to.addend ? load(to.addend + r * to.addend_stride + j, count) : Vec{};
      store(to.out.at(r, j), load(sums + r * kPanel + j) + addend, count);
    });
}

template <int Rows, int Vectors, class Body>
INLINE void for_sums(Body body) {
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v) body(r, v);
}

template <int Rows, int Vectors, Product product>
void multiply_tile(const Tile& tile) {
  Vec sums[Rows][Vectors] = {};
  const Matrix& out = tile.to.out;
  const int64_t row_bytes = out.at(1, 0).address - out.data.address;
  for_sums<Rows, Vectors>([&](int r, int v) INLINED {
    if (v * kLanes % kLineFloats == 0) prefetch(out.data.address + r * row_bytes + v * sizeof(Vec));
  });

  const float *a = tile.a, *panel = tile.panel, *const end = panel + tile.words * Vectors * kLanes;
  for (const char* ahead = tile.ahead.start; panel != end; panel += Vectors * kLanes, ahead += tile.ahead.step) {
    prefetch(ahead);
    if constexpr (Vectors * kLanes > kLineFloats) prefetch(ahead + 64);
    UNROLL for (int half = 0; half < (product == Product::widened ? 2 : 1); ++half, ++a) {
      Vec b[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        b[v] = load(panel + v * kLanes);
        if constexpr (product == Product::widened) b[v] = Vec(half ? Bits(b[v]) & 0xffff0000 : Bits(b[v]) << 16);
      }
      for_sums<Rows, Vectors>([&](int r, int v) INLINED {
        sums[r][v] = add_product<product == Product::pairs>(a + r * kStride, b[v], sums[r][v]);
      });
      asm("" ::: "memory");  // loads the words again for the second half: holding them would spill the sums
    }
  }

  const Target to = tile.to;  // the stores below could alias the original
  if (to.out.cols < Vectors * kLanes) {
    float whole[Rows * kPanel];
    for_sums<Rows, Vectors>([&](int r, int v) INLINED { store(whole + r * kPanel + v * kLanes, sums[r][v]); });
    return finish_ragged(to, whole);
  }
  if (to.addend)
    for_sums<Rows, Vectors>(
        [&](int r, int v) INLINED { sums[r][v] += load(to.addend + r * to.addend_stride + v * kLanes); });
  const auto write = [&](auto* at) INLINED {
    for_sums<Rows, Vectors>([&](int r, int v) INLINED { store(at + r * to.out.row_stride + v * kLanes, sums[r][v]); });
  };
  if (to.out.data.bf16) write(to.out.data.halves());
  else write(to.out.data.floats());
}

template <Product product, int... I>
void multiply_tile(int64_t vectors, const Tile& tile, std::integer_sequence<int, I...>) {
  static constexpr void (*kBySize[2][kTileRows])(const Tile&) = {{multiply_tile<I + 1, 1, product>...},
                                                                 {multiply_tile<I + 1, 2, product>...}};
  kBySize[vectors - 1][tile.to.out.rows - 1](tile);
}

// All rows of the target times one panel. ahead(tile, tiles, the tile's end row) says what each tile prefetches.
template <class NextAhead>
void multiply_panel(Left a, const Panel& b, const Target& to, NextAhead ahead) {
  constexpr std::make_integer_sequence<int, kTileRows> kHeights;
  const int tiles = ceil_div(to.out.rows, kTileRows), least = to.out.rows / tiles, taller = to.out.rows % tiles;
  for (int i = 0, row = 0; i < tiles; ++i) {
    const Range rows{row, row + least + (i < taller)};
    const Tile tile{a.from_row(row).data, b.data, b.words, to.block(rows, 0), ahead(i, tiles, rows.end)};
    if (!b.pairs) multiply_tile<Product::fp32>(b.vectors, tile, kHeights);
    else if (!a.pairs) multiply_tile<Product::widened>(b.vectors, tile, kHeights);
    else if constexpr (kDotPairs) multiply_tile<Product::pairs>(b.vectors, tile, kHeights);
    row = rows.end;
  }
}

}  // namespace
