// Attention of one query a row over a slotted cache. Keys and values go to registers a square at a time, kLanes
// positions by kLanes dimensions, and there serve every query of the adjacent rows that share those positions.
#pragma once

#include <array>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "pack.h"
#include "parallel.h"
#include "simd.h"

namespace {

constexpr int kTeamRows = 32;
constexpr size_t kLead = 96 / kLanes;  // segments between a prefetch and its use

// A block of kLanes positions, and adjacent rows whose slots are equal there. A position that they do not see
// repeats one that they do, since its own slot may hold anything.
struct Segment {
  std::array<int32_t, kLanes> slots;
  int64_t block;
  Range rows;
};

Range seen_blocks(const Attention& in, int64_t row) {
  return {in.first_seen(row) / kLanes, ceil_div(in.paths.lengths[row], kLanes)};
}

// Adjacent rows that a thread takes together.
struct Team {
  Range rows;
  int64_t blocks = 0;
  std::vector<Segment> segments;  // by block, so that each row meets its own in order

  Team(const Attention& in, Range rows) : rows(rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) blocks = std::max(blocks, seen_blocks(in, row).end);
    for (int64_t block = 0; block < blocks; ++block)
      for (int64_t row = rows.begin; row < rows.end; ++row)
        if (const Range seen = seen_blocks(in, row); seen.begin <= block && block < seen.end) add(in, block, row);
  }

  void add(const Attention& in, int64_t block, int64_t row) {
    const int64_t start = block * kLanes, first = in.first_seen(row), last = in.paths.lengths[row] - 1;
    Segment own{{}, block, {row, row + 1}};
    if (first <= start && start + kLanes - 1 <= last)
      std::memcpy(&own.slots, in.paths.slots(row) + start, sizeof own.slots);
    else
      for (int j = 0; j < kLanes; ++j) own.slots[j] = in.paths.slots(row)[std::clamp(start + j, first, last)];
    Segment* previous = segments.empty() ? nullptr : &segments.back();
    if (previous && previous->block == block && previous->rows.end == row && previous->slots == own.slots)
      ++previous->rows.end;
    else segments.push_back(own);
  }
};

// sums[i] += factors[i] @ square for `count` vectors. With `Pairs`, both hold words of two bf16 numbers.
template <bool Pairs = false>
INLINE void add_products(const Vec (&square)[kLanes], const float* factors, float* sums, int64_t count) {
  for (const float* end = factors + count * kLanes; factors != end; factors += kLanes, sums += kLanes) {
    Vec halves[2] = {load(sums), Vec{}};
    UNROLL for (int j = 0; j < kLanes; ++j) halves[j % 2] = add_product<Pairs>(factors + j, square[j], halves[j % 2]);
    store(sums, halves[0] + halves[1]);
  }
}

// One team and one KV head. Its arrays are [vector of dimensions or of positions][query][kLanes].
class AttentionTask {
 public:
  static int64_t floats(const Attention& in, const Team& team) {
    return team.rows.size() * (in.q.heads / in.k.heads) * (round_up(in.q.size, kLanes) + team.blocks * kLanes);
  }

  AttentionTask(const Attention& in, const Team& team, int64_t kv_head, float* memory)
      : in(in),
        team(team),
        kv_head(kv_head),
        group(in.q.heads / in.k.heads),
        queries(team.rows.size() * group),
        vectors(memory),
        scores(memory + queries * round_up(in.q.size, kLanes)) {}

  void run() const {
    std::memset(vectors, 0, floats(in, team) * sizeof(float));
    for (size_t step = 0; step < std::min(kLead, team.segments.size()); ++step)
      for (int32_t slot : team.segments[step].slots) prefetch(in.k.at(slot, kv_head), in.k.size);
    if (kDotPairs && in.q.data.bf16 && in.k.data.bf16) score<kDotPairs>();
    else score<false>();
    for_queries([&](int64_t query, int64_t row, int64_t) { softmax(query, row); });
    std::memset(vectors, 0, (scores - vectors) * sizeof(float));
    for_squares<false>(in.v, [&](Vec(&values)[kLanes], float* sums, float* weights, int64_t count) INLINED {
      add_products(values, weights, sums, count);
    });
    for_queries([&](int64_t query, int64_t row, int64_t head) {
      const Pointer out = in.out + (row * in.q.heads + head) * in.q.size;
      for_vectors(in.q.size, [&](int64_t d, int n) { store(out + d, load(at(vectors, d / kLanes, query)), n); });
    });
  }

 private:
  const Attention& in;
  const Team& team;
  const int64_t kv_head, group, queries;
  float *const vectors, *const scores;  // `vectors` holds the queries, then the outputs

  float* at(float* array, int64_t vector, int64_t query) const { return array + (vector * queries + query) * kLanes; }

  template <class Body>
  void for_queries(Body body) const {
    for (int64_t row = team.rows.begin, query = 0; row < team.rows.end; ++row)
      for (int64_t member = 0; member < group; ++member) body(query++, row, kv_head * group + member);
  }

  template <bool Pairs>
  static INLINE Vec load_words(Pointer vector, int64_t size, int64_t word, int count) {
    return Pairs ? load_pairs(vector + 2 * word, size - 2 * word) : load(vector + word, count);
  }

  // Calls body(square, its queries' vectors, their scores, how many they are).
  template <bool Pairs, class Body>
  void for_squares(const Heads& cache, Body body) const {
    const auto visit = [&](auto bf16) INLINED {  // a constant, which keeps its test out of the loops
      const Pointer head{cache.at(0, kv_head).address, bf16};
      const int64_t size = cache.size, stride = cache.token_stride;
      for (size_t i = 0, total = team.segments.size(); i < total; ++i) {
        // The values follow the last keys.
        const Segment &segment = team.segments[i], &later = team.segments[(i + kLead) % total];
        const Heads& ahead = i + kLead < total ? cache : in.v;
        const Pointer later_head{ahead.at(0, kv_head).address, bf16};
        const int64_t query = (segment.rows.begin - team.rows.begin) * group, later_stride = ahead.token_stride;
        for_vectors(words(size, Pairs), [&](int64_t w, int count) INLINED {
          const Pointer line = later_head + (Pairs ? 2 * w : w);
          if ((line.address - later_head.address) % 64 == 0)
            UNROLL for (int32_t slot : later.slots) prefetch((line + slot * later_stride).address);
          Vec square[kLanes];
          UNROLL for (int j = 0; j < kLanes; ++j)
            square[j] = load_words<Pairs>(head + segment.slots[j] * stride, size, w, count);
          body(square, at(vectors, w / kLanes, query), at(scores, segment.block, query), segment.rows.size() * group);
        });
      }
    };
    if (Pairs || cache.data.bf16) visit(std::true_type{});
    else visit(std::false_type{});
  }

  template <bool Pairs>
  void score() const {
    for_queries([&](int64_t query, int64_t row, int64_t head) {
      for_vectors(words(in.q.size, Pairs), [&](int64_t w, int count) {
        store(at(vectors, w / kLanes, query), load_words<Pairs>(in.q.at(row, head), in.q.size, w, count));
      });
    });
    for_squares<Pairs>(in.k, [&](Vec(&keys)[kLanes], float* q, float* dots, int64_t count) INLINED {
      transpose(keys);
      add_products<Pairs>(keys, q, dots, count);
    });
  }

  void softmax(int64_t query, int64_t row) const {
    const Range blocks = seen_blocks(in, row);
    const int first = in.first_seen(row), length = in.paths.lengths[row];
    const auto update = [&](auto change) {
      for (int64_t b = blocks.begin; b < blocks.end; ++b)
        store(at(scores, b, query), change(load(at(scores, b, query)), int(b * kLanes)));
    };
    Vec tops = splat(-kInfinity), sums{};
    update([&, scale = in.scale, softcap = in.softcap](Vec dots, int start) {
      const Vec seen = lanes_below(length - start) ? soft_capped(dots * scale, softcap) : splat(-kInfinity);
      const Vec masked = lanes_below(first - start) ? splat(-kInfinity) : seen;
      tops = max(tops, masked);
      return masked;
    });
    update([&, top = max_lanes(tops)](Vec masked, int) {
      const Vec weights = exp_nonpositive(masked - top);
      sums += weights;
      return weights;
    });
    update([inverse = 1 / sum_lanes(sums)](Vec weights, int) { return weights * inverse; });
  }
};

void decode_attention(const Attention& in, int threads) {
  const int64_t rows = in.q.tokens, kv_heads = in.k.heads;
  int64_t blocks = 0;
  for (int64_t row = 0; row < rows; ++row) blocks += seen_blocks(in, row).size();
  threads = threads_for(blocks * (in.q.heads + 4 * kv_heads) * in.q.size, threads);  // fetching costs 4 queries

  int64_t count = ceil_div(rows, kTeamRows), own_floats = 0;
  while (count < rows && count * kv_heads % threads) ++count;
  std::vector<Team> teams;
  for (int64_t i = 0; i < count; ++i) {
    teams.emplace_back(in, Range{0, rows}.share(i, count));
    own_floats = std::max(own_floats, round_up(AttentionTask::floats(in, teams.back()), kLineFloats));
  }
  float* const memory = scratch(threads * own_floats);
  parallel_queue(count * kv_heads, threads, [&](int64_t task, int thread) {
    AttentionTask(in, teams[task / kv_heads], task % kv_heads, memory + thread * own_floats).run();
  });
}

}  // namespace
