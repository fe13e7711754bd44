// Vectors of the widest floats that the compiler's flags allow, on GCC's and Clang's vector extensions.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels.h"

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 16")

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
#ifdef __AVX512BF16__
constexpr bool kDotPairs = true;
#else
constexpr bool kDotPairs = false;
#endif
constexpr int kLineFloats = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

INLINE Vec splat(float x) { return x - Vec{}; }

template <int... I>
INLINE Ints lane_numbers(std::integer_sequence<int, I...>) {
  return Ints{I...};
}
INLINE Ints lanes_below(int count) { return lane_numbers(Lanes{}) < count; }

INLINE Vec load(const float* from) {
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}
INLINE void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

// The first `count` lanes; the others load as 0 and their memory is not touched.
INLINE Vec load(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, __m256i(lanes_below(count)));
#else
  Vec x{};
  for (int i = 0; i < count; ++i) x[i] = from[i];
  return x;
#endif
}
INLINE void store(float* to, Vec x, int64_t count) {
  if (count >= kLanes) return store(to, x);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#else
  for (int i = 0; i < count; ++i) to[i] = x[i];
#endif
}

// To the nearest bf16 number, ties to even. A NaN stays one.
INLINE Vec rounded(Vec x) {
  const Bits bits = Bits(x), nearest = bits + 0x7fff + (bits >> 16 & 1);
  return Vec((x == x ? nearest : bits | 0x400000) & 0xffff0000);
}

INLINE Vec load(const uint16_t* from) {
  Halves x;
  std::memcpy(&x, from, sizeof x);
#if defined(__AVX512F__)
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))) << 16);
#elif defined(__AVX2__)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(x))) << 16);
#else
  return Vec(__builtin_convertvector(x, Bits) << 16);
#endif
}
INLINE void store(uint16_t* to, Vec x) {
#ifdef __AVX512BF16__
  const Halves halves = Halves(_mm512_cvtneps_pbh(x));
#else
  const Halves halves = __builtin_convertvector(Bits(rounded(x)) >> 16, Halves);
#endif
  std::memcpy(to, &halves, sizeof halves);
}

// The first `count` of 2 * kLanes bf16 numbers as they lie in memory, and then zeros.
__attribute__((noinline)) Vec load_some(const uint16_t* from, int64_t count) {
  Vec x{};
  std::memcpy(&x, from, count * sizeof *from);
  return x;
}
__attribute__((noinline)) void store_some(uint16_t* to, Vec x, int64_t count) {
  uint16_t whole[kLanes];
  store(whole, x);
  std::memcpy(to, whole, count * sizeof *to);
}

INLINE Vec load(Pointer from, int64_t count) {
  if (!from.bf16) return load(from.floats(), count);
  if (count >= kLanes) return load(from.halves());
  uint16_t whole[2 * kLanes];
  const Vec some = load_some(from.halves(), count);
  std::memcpy(whole, &some, sizeof some);
  return load(whole);
}
INLINE void store(Pointer to, Vec x, int64_t count) {
  if (!to.bf16) store(to.floats(), x, count);
  else if (count >= kLanes) store(to.halves(), x);
  else store_some(to.halves(), x, count);
}

// Calls body(index, lanes in use) for each vector of a row.
template <class Body>
INLINE void for_vectors(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, int(size - i));
}

INLINE void convert(Pointer from, Pointer to, int64_t size) {
  for_vectors(size, [=](int64_t i, int count) { store(to + i, load(from + i, count), count); });
}

INLINE void prefetch(const void* address) { __builtin_prefetch(address); }
INLINE void prefetch(Pointer row, int64_t size) {
  for (const char *line = row.address, *end = (row + size).address; line < end; line += 64) prefetch(line);
}

INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

INLINE Vec max(Vec a, Vec b) { return b > a ? b : a; }  // ignores a NaN in b
INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

template <int... I>
INLINE Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Ints{I...});
#endif
}

// Words of two bf16 numbers, from fp32 numbers that bf16 holds exactly.
INLINE Vec paired(Vec first, Vec second) { return Vec(Bits(first) >> 16 | Bits(second)); }

template <int... I>
INLINE Vec paired_neighbours(Vec a, Vec b, std::integer_sequence<int, I...>) {
  return paired(shuffle<2 * I...>(a, b), shuffle<2 * I + 1 ...>(a, b));
}

// Up to 2 * kLanes of `count` numbers as words, and then zeros.
INLINE Vec load_pairs(Pointer from, int64_t count) {
  if (from.bf16) return count >= 2 * kLanes ? load(from.floats()) : load_some(from.halves(), count);
  const Vec second = count > kLanes ? load(from.floats() + kLanes, count - kLanes) : Vec{};
  return paired_neighbours(rounded(load(from.floats(), count)), rounded(second), Lanes{});
}

// sums + *word * b in each lane. With `Pairs`, which needs kDotPairs, the product is the dot product of two pairs.
template <bool Pairs>
INLINE Vec add_product(const float* word, Vec b, Vec sums) {
#ifdef __AVX512BF16__
  if constexpr (Pairs) {
    uint32_t pair;
    std::memcpy(&pair, word, sizeof pair);
    return _mm512_dpbf16_ps(sums, __m512bh(b), __m512bh(pair + Bits{}));
  }
#endif
  return fma(splat(*word), b, sums);
}

// Swaps a's odd runs of `Run` lanes with b's even ones.
template <int Run, int... I>
INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, I...>) {
  const Vec even = shuffle<(I & Run ? kLanes + I - Run : I)...>(a, b);
  b = shuffle<(I & Run ? kLanes + I : I + Run)...>(a, b);
  a = even;
}

template <int Run = kLanes / 2>
INLINE void transpose(Vec (&rows)[kLanes]) {
  UNROLL for (int i = 0; i < kLanes; ++i)
    if (!(i & Run)) exchange<Run>(rows[i], rows[i + Run], Lanes{});
  if constexpr (Run > 1) transpose<Run / 2>(rows);
}

template <int Run = kLanes / 2, class Combine>
INLINE float reduce(Vec x, Combine combine) {
  Vec y = x;
  exchange<Run>(x, y, Lanes{});
  if constexpr (Run > 1) return reduce<Run / 2>(combine(x, y), combine);
  return combine(x, y)[0];
}
INLINE float sum_lanes(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return a + b; });
}
INLINE float max_lanes(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return max(a, b); });
}

// e^x = power * (1 + rest) for x <= 0, and exactly 0 below fp32's normal range.
struct Exponential {
  Vec power, rest;

  INLINE explicit Exponential(Vec x) {
    constexpr float kLowest = -87.f, kLog2e = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
    constexpr float kRound = 12582912.f + 127;  // adding it leaves round(x), biased as an exponent, in the low bits
    const Ints vanishes = x < kLowest;
    x = vanishes ? Vec{} : x;
    const Vec shifted = fma(x, splat(kLog2e), splat(kRound)), n = shifted - kRound;
    const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
    Vec series = splat(1.f / 5040);
    UNROLL for (float factorial : {720.f, 120.f, 24.f, 6.f, 2.f}) series = fma(series, r, splat(1 / factorial));
    rest = fma(series, r * r, r);
    power = vanishes ? Vec{} : Vec(Bits(shifted) << 23);
  }
};

INLINE Vec exp_nonpositive(Vec x) {
  const Exponential e(x);
  return fma(e.power, e.rest, e.power);
}

// cap * tanh(x / cap), or x for a cap of 0.
INLINE Vec soft_capped(Vec x, float cap) {
  if (cap == 0) return x;
  const Exponential e(abs(x) * (-2 / cap));
  const Vec expm1 = fma(e.power, e.rest, e.power - 1), size = -cap * expm1 / (2 + expm1);
  return x < 0 ? -size : size;
}

}  // namespace
