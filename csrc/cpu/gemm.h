// Matrix products. Each thread owns a rectangle of the output. It copies a block of the left operand's rows, then
// passes the right operand's panels over them, one register tile at a time.
#pragma once

#include "kernels.h"
#include "memory.h"
#include "pack.h"
#include "parallel.h"
#include "simd.h"
#include "tile.h"

namespace {

constexpr int kLinearRows = 192, kMatmulRows = 528;  // matmul copies each panel too, and spreads that over more rows
constexpr int kLeadBytes = 6144;

// Threads as a grid over the output's rows and panels.
struct Grid {
  int64_t rows, panels;
  int threads, across = 1;

  // Minimises a thread's work. Fetching a row of `a` costs as much as a panel's arithmetic on it, and fetching a
  // panel as much as `panel_cost` rows' arithmetic.
  Grid(Matrix out, int64_t depth, int64_t panel_cost, int most_threads)
      : rows(out.rows),
        panels(ceil_div(out.cols, kPanel)),
        threads(threads_for((rows + panel_cost) * panels * depth, most_threads)) {
    const auto work = [&](int n) { return (ceil_div(rows, threads / n) + panel_cost) * (ceil_div(panels, n) + 1); };
    for (int n = 2; n <= threads; ++n)
      if (threads % n == 0 && work(n) < work(across)) across = n;
  }

  // Calls body(rows, panels, thread) for blocks of at most `most_rows`.
  template <class Body>
  void run(int64_t most_rows, Body body) const {
    parallel(threads, [&](int thread) {
      const Range my_rows = Range{0, rows}.share(thread / across, threads / across);
      const Range my_panels = Range{0, panels}.share(thread % across, across);
      const int64_t blocks = my_panels.size() ? ceil_div(my_rows.size(), most_rows) : 0;
      for (int64_t i = 0; i < blocks; ++i) body(my_rows.share(i, blocks), my_panels, thread);
    });
  }
};

// The panel's tiles share the prefetching of a later one. A lone tile waits for memory, and fetches what follows it.
void multiply_packed(Left a, const Panel& b, const Panel& later, const Target& to) {
  if (to.out.rows <= kTileRows) {
    const Ahead following{reinterpret_cast<const char*>(b.data) + kLeadBytes, int64_t(b.vectors * sizeof(Vec))};
    return multiply_panel(a, b, to, [&](int, int, int) { return following; });
  }
  const int64_t steps = ceil_div(to.out.rows, kTileRows) * b.words;
  const int64_t step = std::min<int64_t>(ceil_div(later.floats() * sizeof(float), steps), b.vectors * sizeof(Vec));
  multiply_panel(a, b, to, [&](int tile, int, int) {
    return Ahead{reinterpret_cast<const char*>(later.data) + tile * step * b.words, step};
  });
}

// What a thread of `linear` holds for a block of rows, as offsets in floats.
struct LinearMemory {
  int64_t low_stride = 0, low, low_copies, with_lora, partial, floats;

  LinearMemory(const Linear& in, const Grid& grid, bool pairs) {
    const int64_t rows = std::min<int64_t>(grid.rows, kLinearRows);
    int64_t copies = 0;
    for (const Lora* lora = in.loras; lora != in.loras + in.lora_count; ++lora) {
      low_stride = std::max(low_stride, round_up(lora->down.cols, kLineFloats));
      copies = std::max(copies, lora->parts * DepthBlocks(lora->rank(), pairs).count());
    }
    const bool keeps_sums = in.out.data.bf16 && DepthBlocks(in.x.cols, pairs).count() > 1;
    low = kLinearRows * kStride;
    low_copies = low + rows * low_stride;
    with_lora = low_copies + copies * rows * kStride;
    partial = with_lora + rows * kPanel;
    floats = round_up(partial + keeps_sums * rows * ceil_div(grid.panels, grid.across) * kPanel, kLineFloats);
  }
};

// One thread's rows and panels of `linear`. Threads that share rows each compute their low-rank product: it is a panel
// or two, and saves them a barrier.
class LinearBlock {
 public:
  LinearBlock(const Linear& in, bool pairs, Range rows, Range panels, const LinearMemory& offsets, float* memory)
      : in(in),
        rows(rows),
        all{0, rows.size()},
        panels(panels),
        blocks(in.x.cols, pairs),
        a{memory, pairs},
        low_copies{memory + offsets.low_copies, pairs},
        low{memory + offsets.low, rows.size(), offsets.low_stride, offsets.low_stride, 1},
        with_lora(memory + offsets.with_lora),
        partial(memory + offsets.partial) {}

  void run() const {
    // Few rows leave room to copy several blocks of depth. Then a panel is read through, in the order of memory.
    const int64_t together = kLinearRows / rows.size();
    for (int64_t first = 0; first < blocks.count(); first += together) {
      const Range copied{first, std::min(first + together, blocks.count())};
      const auto left = [&](int64_t block) { return a.from_row((block - first) * rows.size()); };
      for (int64_t block = copied.begin; block < copied.end; ++block) take_rows(left(block), block);
      for (int64_t p = panels.begin; p < panels.end; ++p)
        for (int64_t block = copied.begin; block < copied.end; ++block) {
          const Panel panel = panel_at(in.weight, blocks[block], p);
          multiply_packed(left(block), panel, after(copied, block, p), target(block, p));
        }
    }
  }

 private:
  const Linear& in;
  const Range rows, all, panels;
  const DepthBlocks blocks;
  const Left a, low_copies;
  const Matrix low;
  float *const with_lora, *const partial;

  static Matrix dense(float* data, const Target& like) { return {data, like.out.rows, like.out.cols, kPanel, 1}; }

  void take_rows(Left left, int64_t block) const {
    const Range depth = blocks[block];
    left.fill(in.x.block(rows.begin, depth.begin, rows.size(), depth.size()));
    for_adapters([&](const Lora& lora, Range own) {
      project_down(left, lora, own, depth);
      if (depth.end == in.x.cols) copy_low(lora, own);
    });
  }

  // The panel that `run` reads next; an empty one at the end.
  Panel after(Range copied, int64_t block, int64_t p) const {
    if (block + 1 < copied.end) return panel_at(in.weight, blocks[block + 1], p);
    if (p + 1 < panels.end) return panel_at(in.weight, blocks[copied.begin], p + 1);
    return panel_at(in.weight, copied.end < blocks.count() ? blocks[copied.end] : Range{}, panels.begin);
  }

  // The sums stay in fp32 until the last block, which also takes in the adapters' terms.
  Target target(int64_t block, int64_t p) const {
    const Target out = Target{in.out, in.bias, 0}.block(rows, p * kPanel);
    const Matrix sums = in.out.data.bf16 ? dense(partial + (p - panels.begin) * rows.size() * kPanel, out) : out.out;
    const bool last = block + 1 == blocks.count();
    Target to = block == 0 ? out : Target::onto(sums);
    if (last && in.lora_count) to = add_adapters(p, to);
    to.out = last ? out.out : sums;
    return to;
  }

  // Calls body(adapter, rows of the block) for each run of rows that have one adapter.
  template <class Body>
  void for_adapters(Body body) const {
    if (!in.choices) return in.lora_count ? body(*in.loras, all) : void();
    const int32_t* choices = in.choices + rows.begin;
    for (int64_t begin = 0, end = 0; begin < all.end; begin = end) {
      while (end < all.end && choices[end] == choices[begin]) ++end;
      if (choices[begin] >= 0) body(in.loras[choices[begin]], Range{begin, end});
    }
  }

  // Calls body(block of the rank, where that block of the part's low-rank product is copied).
  template <class Body>
  void for_rank_blocks(const Lora& lora, int64_t part, Range own, Body body) const {
    const DepthBlocks ranks(lora.rank(), a.pairs);
    for (int64_t i = 0; i < ranks.count(); ++i)
      body(ranks[i], low_copies.from_row((part * ranks.count() + i) * rows.size() + own.begin));
  }

  void project_down(Left left, const Lora& lora, Range own, Range depth) const {
    const Matrix sums = low.block(0, 0, low.rows, lora.down.cols);
    const Target to = depth.begin ? Target::onto(sums) : Target{sums, nullptr, 0};
    for (int64_t p = 0, count = stored_panels(lora.down).end; p < count; ++p) {
      const Panel next = p + 1 < count ? panel_at(lora.down, depth, p + 1) : panel_at(in.weight, depth, panels.begin);
      multiply_packed(left.from_row(own.begin), panel_at(lora.down, depth, p), next, to.block(own, p * kPanel));
    }
  }

  void copy_low(const Lora& lora, Range own) const {
    for (int64_t part = 0; part < lora.parts; ++part)
      for_rank_blocks(lora, part, own, [&](Range ranks, Left copy) {
        copy.fill(low.block(own.begin, part * lora.rank() + ranks.begin, own.size(), ranks.size()));
      });
    if (in.low.data.address && panels.begin == 0)
      for (int64_t r = own.begin; r < own.end; ++r) convert(low.at(r, 0), in.low.at(rows.begin + r, 0), in.low.cols);
  }

  // The target's addend plus the adapters' terms, as a new addend.
  Target add_adapters(int64_t p, const Target& to) const {
    const Target sums = Target::onto(dense(with_lora, to));
    if (!to.addend) std::fill_n(with_lora, rows.size() * kPanel, 0.f);
    else
      for (int64_t r = 0; r < rows.size(); ++r)
        for_vectors(to.out.cols, [&](int64_t j, int count) {
          store(with_lora + r * kPanel + j, load(to.addend + r * to.addend_stride + j, count));
        });
    for_adapters([&](const Lora& lora, Range own) {
      for (int64_t part = 0; part < lora.parts; ++part) {
        const Packed& up = lora.ups[part];
        if (p < stored_panels(up).begin || p >= stored_panels(up).end) continue;
        Target mine = sums.block(own, 0);
        mine.out.cols = std::min<int64_t>(kPanel, up.cols - p * kPanel);
        for_rank_blocks(lora, part, own, [&](Range ranks, Left copy) {
          const Panel next = panel_at(up, ranks, std::min(p + 1, stored_panels(up).end - 1));
          multiply_packed(copy, panel_at(up, ranks, p), next, mine);
        });
      }
    });
    return sums;
  }
};

void linear(const Linear& in, int threads) {
  const bool pairs = kDotPairs && in.x.data.bf16 && in.weight.bf16;
  const Grid grid(in.out, in.x.cols, 16, threads);
  const LinearMemory offsets(in, grid, pairs);
  float* const memory = scratch(grid.threads * offsets.floats);
  grid.run(kLinearRows, [&](Range rows, Range panels, int thread) {
    LinearBlock(in, pairs, rows, panels, offsets, memory + thread * offsets.floats).run();
  });
}

void prefetch_share(Matrix block, int64_t index, int64_t count) {
  if (block.col_stride != 1) block = block.transposed();
  const Range rows = Range{0, block.rows}.share(index, count);
  for (int64_t i = rows.begin; i < rows.end; ++i) prefetch(block.at(i, 0), block.cols);
}

void matmul(Matrix a, Matrix b, Matrix out, bool accumulate, int threads) {
  if (a.cols == 0) {
    for (int64_t i = 0; i < out.rows && !accumulate; ++i) std::fill_n(out.at(i, 0).floats(), out.cols, 0.f);
    return;
  }
  constexpr int64_t kOwnFloats = kMatmulRows * kStride + kMaxWords * kPanel;
  const bool pairs = kDotPairs && a.data.bf16 && b.data.bf16;
  const DepthBlocks blocks(a.cols, pairs);
  const Grid grid(out, a.cols, 32, threads);
  float* const memory = scratch(grid.threads * kOwnFloats);
  grid.run(kMatmulRows, [&](Range rows, Range panels, int thread) {
    float* const own = memory + thread * kOwnFloats;
    const Left left{own + kMaxWords * kPanel, pairs};
    for (int64_t block = 0; block < blocks.count(); ++block) {
      const Range depth = blocks[block];
      const Target to = accumulate || block ? Target::onto(out) : Target{out, nullptr, 0};
      const auto source = [&](int64_t p) {
        return b.block(depth.begin, p * kPanel, depth.size(), std::min<int64_t>(kPanel, b.cols - p * kPanel));
      };
      left.fill(a.block(rows.begin, depth.begin, rows.size(), depth.size()));
      for (int64_t p = panels.begin; p < panels.end; ++p) {
        const Panel panel(own, depth.size(), source(p).cols, pairs);
        panel.fill(source(p));
        // This many rows can outgrow the second-level cache, so each tile fetches the next one's.
        multiply_panel(left, panel, to.block(rows, p * kPanel), [&](int tile, int tiles, int end_row) {
          if (p + 1 < panels.end) prefetch_share(source(p + 1), tile, tiles);
          const float* next = left.from_row(tile + 1 < tiles ? end_row : 0).data;
          return Ahead{reinterpret_cast<const char*>(next), kTileRows * kStride * sizeof(float) / kMaxWords};
        });
      }
    }
  });
}

}  // namespace
