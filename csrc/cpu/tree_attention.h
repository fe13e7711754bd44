// Attention over a forest, by online softmax. The output and dQ come from panels of queries that meet their keys; dK
// and dV come from panels of keys that meet their queries. One task writes each result, in an order that the layout
// alone decides, so any thread may take any task.
#pragma once

#include <cmath>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "parallel.h"
#include "simd.h"
#include "tree_panel.h"

namespace {

// Rows first <= i < end descend from the key.
template <class T>
struct KeyPlace {
  T first, end, position;
};

template <class T>
struct QueryPlace {
  T row, position;
};

// One of the two is a vector of places. Unseen pairs score -infinity.
template <class Query, class Key>
INLINE Vec masked(Vec scores, const Query& query, const Key& key, int32_t window) {
  const Vec none = splat(-kInfinity);
  scores = query.row >= key.first ? scores : none;
  scores = query.row < key.end ? scores : none;
  return query.position - key.position < window ? scores : none;
}

// From a vector of q·k and one of d_out·v, the softmax's weights and the gradient of q·k.
struct ScoreGradient {
  Vec weights, d_dots;

  template <class Query, class Key>
  INLINE ScoreGradient(const TreeAttention& in, const Query& query, const Key& key, Vec dots, Vec d_weights, Vec lse,
                       Vec delta) {
    const Vec scores = soft_capped(dots * in.scale, in.softcap);
    weights = exp_nonpositive(masked(scores, query, key, in.window) - lse);
    d_dots = weights * (d_weights - delta) * in.scale;
    if (in.softcap == 0) return;
    const Vec tanh = scores / in.softcap;
    d_dots *= 1 - tanh * tanh;
  }
};

struct KeyBlock {
  Pointer k[kBlock], v[kBlock];
  KeyPlace<int32_t> places[kBlock];
  int count = 0;
};

// Up to kPanel queries of one KV head in one tile. Query n is member n % group of row n / group.
class QueryPanel {
 public:
  QueryPanel(const TreeAttention& in, Range queries, int64_t kv_head)
      : in(in), size(in.q.size), count(queries.size()), kv_head(kv_head) {
    const int64_t group = in.q.heads / in.k.heads;
    for (int64_t lane = 0, row = queries.begin / group, member = queries.begin % group; lane < kPanel; ++lane) {
      rows[lane] = row, heads[lane] = kv_head * group + member;
      places[lane / kLanes].row[lane % kLanes] = row;
      places[lane / kLanes].position[lane % kLanes] = in.positions[row];
      if (lane + 1 < count && ++member == group) member = 0, ++row;  // spare lanes repeat the last query
    }
  }

  void forward(Pointer out, float* lse, float* memory) const {
    float *const q = memory, *const sums = q + size * kPanel, *const spare = sums + size * kPanel;
    load_heads(in.q, q);
    std::fill_n(sums, size * kPanel, 0.f);
    const Vec lowest = splat(std::numeric_limits<float>::lowest());  // finite, for a lane that sees none of a block
    Vec tops[2] = {lowest, lowest}, totals[2] = {};
    for_key_blocks([&](const KeyBlock& keys) {
      alignas(64) float scores[kBlock * kPanel];
      Block{in.q, keys.k, keys.count, spare}.dot_products(q, scores);
      for (int v = 0; v < 2; ++v)
        scale_lanes(sums + v * kLanes, size, weigh(keys, places[v], scores + v * kLanes, tops[v], totals[v]));
      Block{in.q, keys.v, keys.count, spare}.add_weighted(scores, sums);
    });
    for (int v = 0; v < 2; ++v) scale_lanes(sums + v * kLanes, size, 1 / totals[v]);
    store_heads(sums, out);
    for (int lane = 0; lane < count; ++lane)
      lse[index(lane)] = tops[lane / kLanes][lane % kLanes] + std::log(totals[lane / kLanes][lane % kLanes]);
  }

  void backward(const TreeGradients& grad, const float* deltas, float* memory) const {
    float *const q = memory, *const d_out = q + size * kPanel, *const dq = d_out + size * kPanel;
    float* const spare = dq + size * kPanel;
    load_heads(in.q, q);
    load_heads(grad.d_out, d_out);
    std::fill_n(dq, size * kPanel, 0.f);
    float lse[kPanel], delta[kPanel];
    for (int lane = 0; lane < kPanel; ++lane)
      lse[lane] = *grad.lse.at(rows[lane], heads[lane]), delta[lane] = deltas[index(lane)];
    for_key_blocks([&](const KeyBlock& keys) {
      alignas(64) float dots[kBlock * kPanel], d_weights[kBlock * kPanel];
      Block{in.q, keys.k, keys.count, spare}.dot_products(q, dots);
      Block{in.q, keys.v, keys.count, spare}.dot_products(d_out, d_weights);
      for (int v = 0; v < 2; ++v)
        for (int j = 0, at = v * kLanes; j < keys.count; ++j, at += kPanel) {
          const ScoreGradient pairs(in, places[v], keys.places[j], load(dots + at), load(d_weights + at),
                                    load(lse + v * kLanes), load(delta + v * kLanes));
          store(dots + at, pairs.d_dots);
        }
      Block{in.q, keys.k, keys.count, spare}.add_weighted(dots, dq);
    });
    store_heads(dq, grad.dq);
  }

 private:
  const TreeAttention& in;
  const int64_t size, count, kv_head;
  int32_t rows[kPanel], heads[kPanel];
  QueryPlace<Ints> places[2] = {};

  int64_t index(int lane) const { return rows[lane] * in.q.heads + heads[lane]; }

  void load_heads(const Heads& x, float* panel) const {
    load_operand(x, [&](int lane) { return x.at(rows[lane], heads[lane]); }, count, panel);
  }

  void store_heads(const float* panel, Pointer x) const {
    store_panel([&](int lane) { return x + index(lane) * size; }, count, size, panel);
  }

  // The ancestors of the first row that the window leaves, and then the panel's own rows.
  template <class Body>
  void for_key_blocks(Body body) const {
    KeyBlock block;
    const auto add = [&](int32_t address, KeyPlace<int32_t> place) {
      if (block.count == kBlock) body(block), block.count = 0;
      const int j = block.count++;
      block.k[j] = address < 0 ? in.k_cache.at(~address, kv_head) : in.k.at(address, kv_head);
      block.v[j] = address < 0 ? in.v_cache.at(~address, kv_head) : in.v.at(address, kv_head);
      block.places[j] = place;
    };
    const int32_t first = rows[0], stop = rows[count - 1] + 1;
    const int32_t shallowest = *std::min_element(in.positions + first, in.positions + stop);
    const int64_t path = in.path_starts[first];
    for (int32_t p = std::max(0, shallowest - in.window + 1); p < in.positions[first]; ++p)
      add(in.path_addresses[path + p], {0, in.path_ends[path + p], p});
    for (int32_t row = first; row < stop; ++row) add(row, {row, in.ends[row], in.positions[row]});
    body(block);
  }

  // Turns a block's q·k into weights relative to the new `top`. Returns the factor that earlier weights need.
  Vec weigh(const KeyBlock& keys, const QueryPlace<Ints> place, float* scores, Vec& top, Vec& total) const {
    const float scale = in.scale, softcap = in.softcap;
    const int32_t window = in.window, keys_count = keys.count;
    Vec highest = top, sum{};
    for (int j = 0; j < keys_count; ++j) {
      const Vec score = masked(soft_capped(load(scores + j * kPanel) * scale, softcap), place, keys.places[j], window);
      highest = max(highest, score);
      store(scores + j * kPanel, score);
    }
    for (int j = 0; j < keys_count; ++j) {
      const Vec weight = exp_nonpositive(load(scores + j * kPanel) - highest);
      sum += weight;
      store(scores + j * kPanel, weight);
    }
    const Vec shrink = exp_nonpositive(top - highest);
    top = highest, total = fma(total, shrink, sum);
    return shrink;
  }
};

struct QueryBlock {
  Pointer q[kBlock], d_out[kBlock];
  QueryPlace<int32_t> places[kBlock];
  float lse[kBlock], delta[kBlock];
  int count = 0;
};

// Up to kPanel consecutive live keys of one KV head.
class KeyPanel {
 public:
  KeyPanel(const TreeAttention& in, Range rows, int64_t kv_head) : in(in), rows(rows), kv_head(kv_head) {
    for (int lane = 0; lane < rows.size(); ++lane) {
      KeyPlace<Ints>& place = places[lane / kLanes];
      place.first[lane % kLanes] = rows.begin + lane;
      place.end[lane % kLanes] = in.ends[rows.begin + lane];
      place.position[lane % kLanes] = in.positions[rows.begin + lane];
    }
  }

  void backward(const TreeGradients& grad, const float* deltas, float* memory) const {
    const int64_t size = in.k.size;
    float *const k = memory, *const v = k + size * kPanel, *const dk = v + size * kPanel;
    float *const dv = dk + size * kPanel, *const spare = dv + size * kPanel;
    load_heads(in.k, k);
    load_heads(in.v, v);
    std::fill_n(dk, 2 * size * kPanel, 0.f);
    for_query_blocks(grad, deltas, [&](const QueryBlock& queries) {
      alignas(64) float dots[kBlock * kPanel], weights[kBlock * kPanel];
      Block{in.q, queries.q, queries.count, spare}.dot_products(k, dots);
      Block{in.q, queries.d_out, queries.count, spare}.dot_products(v, weights);
      for (int half = 0; half < 2; ++half)
        for (int i = 0, at = half * kLanes; i < queries.count; ++i, at += kPanel) {
          const ScoreGradient pairs(in, queries.places[i], places[half], load(dots + at), load(weights + at),
                                    splat(queries.lse[i]), splat(queries.delta[i]));
          store(dots + at, pairs.d_dots);
          store(weights + at, pairs.weights);
        }
      Block{in.q, queries.d_out, queries.count, spare}.add_weighted(weights, dv);
      Block{in.q, queries.q, queries.count, spare}.add_weighted(dots, dk);
    });
    store_heads(dk, grad.dk);
    store_heads(dv, grad.dv);
  }

 private:
  const TreeAttention& in;
  const Range rows;
  const int64_t kv_head;
  KeyPlace<Ints> places[2] = {};  // no row sees a spare lane

  void load_heads(const Heads& x, float* panel) const {
    load_operand(x, [&](int lane) { return x.at(rows.begin + lane, kv_head); }, rows.size(), panel);
  }

  void store_heads(const float* panel, Pointer x) const {
    const auto vector = [&](int lane) { return x + ((rows.begin + lane) * in.k.heads + kv_head) * in.k.size; };
    store_panel(vector, rows.size(), in.k.size, panel);
  }

  // The queries of the panel's rows and their descendants, without the subtrees that lie beyond the window.
  template <class Body>
  void for_query_blocks(const TreeGradients& grad, const float* deltas, Body body) const {
    const int64_t group = in.q.heads / in.k.heads;
    const int32_t stop = *std::max_element(in.ends + rows.begin, in.ends + rows.end);
    const int32_t deepest = *std::max_element(in.positions + rows.begin, in.positions + rows.end);
    QueryBlock block;
    for (int32_t row = rows.begin; row < stop;) {
      if (in.positions[row] - deepest >= in.window) {
        row = in.ends[row];
        continue;
      }
      for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        if (block.count == kBlock) body(block), block.count = 0;
        const int i = block.count++;
        block.q[i] = in.q.at(row, head), block.d_out[i] = grad.d_out.at(row, head);
        block.lse[i] = *grad.lse.at(row, head), block.delta[i] = deltas[row * in.q.heads + head];
        block.places[i] = {row, in.positions[row]};
      }
      ++row;
    }
    body(block);
  }
};

// Deepest first, like the tiles, so that the last tasks are short.
std::vector<Range> query_panels(const TreeAttention& in) {
  const int64_t group = in.q.heads / in.k.heads;
  std::vector<Range> panels;
  for (int64_t tile = 0; tile < in.tiles.rows; ++tile)
    for (int64_t n = *in.tiles.at(tile, 0) * group, end = *in.tiles.at(tile, 1) * group; n < end; n += kPanel)
      panels.push_back({n, std::min(n + kPanel, end)});
  return panels;
}

int tree_threads(const TreeAttention& in, int threads) {
  int64_t pairs = 0;
  for (int64_t row = 0; row < in.q.tokens; ++row) pairs += std::min<int64_t>(in.positions[row] + int64_t{1}, in.window);
  return threads_for(pairs * in.q.heads * ceil_div(in.q.size, kLanes), threads);
}

void tree_attention(const TreeAttention& in, Pointer out, float* lse, int threads) {
  threads = tree_threads(in, threads);
  const std::vector<Range> panels = query_panels(in);
  const int64_t count = panels.size(), own_floats = in.q.size * (2 * kPanel + kBlock);
  float* const memory = scratch(threads * own_floats);
  parallel_queue(count * in.k.heads, threads, [&](int64_t task, int thread) {
    QueryPanel(in, panels[task % count], task / count).forward(out, lse, memory + thread * own_floats);
  });
}

// deltas[row, head] = d_out · out, the mean of the weights' gradients under the softmax.
void fill_deltas(const TreeGradients& grad, float* deltas, int threads) {
  parallel_for(grad.out.tokens, threads, [&](int64_t row, int) {
    for (int64_t head = 0; head < grad.out.heads; ++head) {
      const Pointer out = grad.out.at(row, head), d_out = grad.d_out.at(row, head);
      Vec sum{};
      for_vectors(grad.out.size, [&](int64_t d, int n) { sum = fma(load(out + d, n), load(d_out + d, n), sum); });
      deltas[row * grad.out.heads + head] = sum_lanes(sum);
    }
  });
}

// Panels of keys go first: one near a root is the longest task, and the many panels of queries even out the threads.
void tree_attention_backward(const TreeAttention& in, const TreeGradients& grad, int threads) {
  threads = tree_threads(in, threads);
  const std::vector<Range> panels = query_panels(in);
  const int64_t count = panels.size(), rows = in.q.tokens, kv_heads = in.k.heads;
  const int64_t key_tasks = ceil_div(rows, kPanel) * kv_heads, own_floats = in.q.size * (4 * kPanel + kBlock);
  float* const memory = scratch(threads * own_floats + rows * in.q.heads);
  float* const deltas = memory + threads * own_floats;
  fill_deltas(grad, deltas, threads);
  parallel_queue(key_tasks + count * kv_heads, threads, [&](int64_t task, int thread) {
    float* const own = memory + thread * own_floats;
    if (task < key_tasks) {
      const int64_t first = task / kv_heads * kPanel;
      KeyPanel(in, {first, std::min(first + kPanel, rows)}, task % kv_heads).backward(grad, deltas, own);
    } else {
      task -= key_tasks;
      QueryPanel(in, panels[task % count], task / count).backward(grad, deltas, own);
    }
  });
}

}  // namespace
