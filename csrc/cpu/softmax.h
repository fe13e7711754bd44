// The step of the head's sweep that adds a tile of logits to a running softmax; head/steps_torch.py describes it.
#pragma once

#include <cmath>

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace {

constexpr float kAbsent = -1e30f;     // ABSENT in head/layout.py
constexpr float kNegligible = -55.f;  // e to this power is lost in a sum that is at least 1, and is far from denormal

void absorb_row(const Absorb in, int64_t row) {
  enum Field { kPeak, kMass, kMoment, kTarget, kTargetSlope };  // of Softmax in head/layout.py
  const auto state = [&](Field field) -> float& { return *in.softmax.at(field, row).floats(); };
  const auto slope = [per_cap = in.temperature / in.softcap](auto z) { return 1 - (z * per_cap) * (z * per_cap); };
  float* const z = in.logits.at(row, 0).floats();
  const int64_t size = in.logits.cols, column = in.columns[row];

  if (in.softcap != 0 || in.temperature != 1)
    for_vectors(size, [&, scale = 1 / in.temperature](int64_t i, int count) {
      store(z + i, soft_capped(load(z + i, count), in.softcap) * scale, count);
    });
  if (column >= 0 && column < size) {
    if (in.softcap != 0) state(kTargetSlope) = slope(z[column]);
    state(kTarget) = std::exchange(z[column], kAbsent);
  }

  Vec tops = splat(state(kPeak)), masses{}, moments{};
  for_vectors(size, [&](int64_t i, int count) { tops = lanes_below(count) ? max(tops, load(z + i, count)) : tops; });
  const float peak = max_lanes(tops), drop = state(kPeak) - peak, decay = std::exp(drop);
  for_vectors(size, [&](int64_t i, int count) INLINED {
    const Vec logits = load(z + i, count), below = lanes_below(count) ? max(logits - peak, splat(kNegligible)) : Vec{};
    Vec powers = lanes_below(count) ? exp_nonpositive(below) : Vec{};
    masses += powers, moments = fma(powers, below, moments);
    if (in.softcap != 0) powers = logits == kAbsent ? Vec{} : powers * slope(logits);
    if (in.mix.data.address) store(in.mix.at(row, 0) + i, powers, count);
  });
  state(kMoment) = (state(kMoment) + state(kMass) * drop) * decay + sum_lanes(moments);
  state(kMass) = state(kMass) * decay + sum_lanes(masses);
  state(kPeak) = peak;
  if (in.total.data.address && decay != 1) {
    float* const total = in.total.at(row, 0).floats();
    for_vectors(in.total.cols, [&](int64_t i, int count) { store(total + i, load(total + i, count) * decay, count); });
  }
}

void absorb(const Absorb& in, int threads) {
  threads = threads_for(in.logits.rows * in.logits.cols, threads);
  parallel_for(in.logits.rows, threads, [&](int64_t row, int) { absorb_row(in, row); });
}

}  // namespace
