// The decoder's row-wise ops and their gradients. Outputs are contiguous.
#pragma once

#include <cmath>

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace {

// `cost` is the vector operations for each vector of a row.
template <class Body>
void for_rows(int64_t rows, int64_t cols, int64_t cost, int threads, Body body) {
  parallel_for(rows, threads_for(rows * cols * cost / kLanes, threads), [&](int64_t row, int) { body(row); });
}

void rotate_token(const Heads x, Floats cos, Floats sin, int64_t token, Pointer out) {
  const int64_t half = x.size / 2;
  for (int64_t head = 0; head < x.heads; ++head) {
    const Pointer from = x.at(token, head), to = out + head * x.size;
    for_vectors(half, [=](int64_t i, int count) INLINED {
      const Vec low = load(from + i, count), high = load(from + half + i, count);
      const Vec c = load(cos.at(token, 0) + i, count), s = load(sin.at(token, 0) + i, count);
      store(to + i, fma(low, c, -(high * s)), count);
      store(to + half + i, fma(high, c, low * s), count);
    });
  }
}

void rotary(Heads x, Floats cos, Floats sin, Pointer out, int threads) {
  const int64_t width = x.heads * x.size;
  for_rows(x.tokens, width, 4, threads, [&](int64_t token) { rotate_token(x, cos, sin, token, out + token * width); });
}

float inverse_rms(Pointer x, int64_t size, float eps) {
  Vec squares{};
  for_vectors(size, [&](int64_t i, int count) { squares = fma(load(x + i, count), load(x + i, count), squares); });
  return 1 / std::sqrt(double{sum_lanes(squares)} / size + eps);
}

void norm_row(const Norm in, Pointer x, Pointer out) {
  const float scale = inverse_rms(x, in.x.cols, in.eps);
  for_vectors(in.x.cols, [=](int64_t i, int count) INLINED {
    store(out + i, load(x + i, count) * scale * (load(in.weight + i, count) + in.offset), count);
  });
}

void rms_norm(const Norm& in, Pointer out, int threads) {
  const int64_t size = in.x.cols;
  for_rows(in.x.rows, size, 4, threads, [&](int64_t row) { norm_row(in, in.x.at(row, 0), out + row * size); });
}

// sum = x + update, and out = its norm.
void add_norm(const Norm& in, Matrix update, Pointer sum, Pointer out, int threads) {
  const int64_t size = in.x.cols;
  for_rows(in.x.rows, size, 6, threads, [&](int64_t row) {
    const Pointer x = in.x.at(row, 0), added = update.at(row, 0), to = sum + row * size;
    for_vectors(size, [=](int64_t i, int n) INLINED { store(to + i, load(x + i, n) + load(added + i, n), n); });
    norm_row(in, to, out + row * size);
  });
}

// With g = upstream * (offset + weight) and n = x * scale, the gradient is (g - n * mean(g * n)) * scale.
void rms_norm_backward(const Norm& in, const NormGradients& grad, int threads) {
  const int64_t size = in.x.cols;
  for_rows(in.x.rows, size, 8, threads, [&](int64_t row) {
    const Pointer x = in.x.at(row, 0), upstream = grad.upstream.at(row, 0);
    const float scale = inverse_rms(x, size, in.eps);
    const auto g = [=](int64_t i, int count) INLINED {
      return load(upstream + i, count) * (load(in.weight + i, count) + in.offset);
    };
    Vec dots{};
    for_vectors(size, [&](int64_t i, int count) { dots = fma(g(i, count), load(x + i, count), dots); });
    const float mean = sum_lanes(dots) * scale / size;
    for_vectors(size, [=](int64_t i, int count) INLINED {
      Vec result = (g(i, count) - load(x + i, count) * scale * mean) * scale;
      if (grad.direct.data.address) result += load(grad.direct.at(row, 0) + i, count);
      store(grad.out + (row * size + i), result, count);
      if (grad.copy.address) store(grad.copy + (row * size + i), result, count);
    });
  });
}

// Both activations are x * sigmoid(t(x)).
struct Activated {
  Vec value, slope;

  INLINE Activated(Vec x, Activation kind) {
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
    const bool gelu = kind == Activation::gelu_tanh;
    const Vec t = gelu ? x * (kLinear + kCubic * x * x) : x, t_slope = gelu ? kLinear + 3 * kCubic * x * x : splat(1);
    const Vec tail = exp_nonpositive(-abs(t)), larger = 1 / (1 + tail), smaller = tail * larger;
    const Vec sigmoid = t < 0 ? smaller : larger;
    value = x * sigmoid;
    slope = sigmoid + x * (larger * smaller) * t_slope;
  }
};

void gated(Matrix gate_up, Activation kind, Pointer out, int threads) {
  const int64_t size = gate_up.cols / 2;
  for_rows(gate_up.rows, size, 16, threads, [&](int64_t row) {
    const Pointer gate = gate_up.at(row, 0), up = gate + size, to = out + row * size;
    for_vectors(size, [=](int64_t i, int count) INLINED {
      store(to + i, Activated(load(gate + i, count), kind).value * load(up + i, count), count);
    });
  });
}

void gated_backward(Matrix gate_up, Matrix grad, Activation kind, Pointer out, int threads) {
  const int64_t size = grad.cols;
  for_rows(grad.rows, size, 16, threads, [&](int64_t row) {
    const Pointer gate = gate_up.at(row, 0), up = gate + size, upstream = grad.at(row, 0), to = out + row * 2 * size;
    for_vectors(size, [=](int64_t i, int count) INLINED {
      const Activated activated(load(gate + i, count), kind);
      const Vec g = load(upstream + i, count);
      store(to + i, g * load(up + i, count) * activated.slope, count);
      store(to + size + i, g * activated.value, count);
    });
  });
}

}  // namespace
