// A vector of floats as wide as the instruction set that this file is compiled for, with loads and stores
// for the three element types. setup.py builds one library per instruction set.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define FDDS_INLINE inline __attribute__((always_inline))
// For short loops over arrays of vectors, which stay in registers only if the loop is gone.
#define FDDS_UNROLL _Pragma("GCC unroll 16")

namespace fdds {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class V>
FDDS_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
FDDS_INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// ---- Moving lanes

// Lane i of the result is lane Pattern::at(i) of `a` followed by `b`.
template <class Pattern, int... I>
FDDS_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::at(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::at(I)...});
#endif
}

template <class Pattern>
FDDS_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Within each block of lanes, interleaves the lower (0) or upper (1) halves of `a` and `b`.
template <int Block, int Upper>
struct Zip {
  static constexpr int at(int i) { return i % 2 * kLanes + i / Block * Block + (Upper * Block + i % Block) / 2; }
};

template <int Distance>
struct Swap {
  static constexpr int at(int i) { return i ^ Distance; }
};

// Transposes every Block x Block square of the Block vectors in `rows`.
template <int Block>
FDDS_INLINE void transpose(Vec (&rows)[Block]) {
  FDDS_UNROLL for (int stage = 0; stage < __builtin_ctz(Block); ++stage) {
    Vec next[Block];
    FDDS_UNROLL for (int i = 0; i < Block / 2; ++i) {
      next[2 * i] = shuffle<Zip<Block, 0>>(rows[i], rows[i + Block / 2]);
      next[2 * i + 1] = shuffle<Zip<Block, 1>>(rows[i], rows[i + Block / 2]);
    }
    FDDS_UNROLL for (int i = 0; i < Block; ++i) rows[i] = next[i];
  }
}

// A vector made of 16-byte pieces that lie `stride` elements apart.
template <class T>
FDDS_INLINE Vec read_pieces(const T* from, [[maybe_unused]] int64_t stride) {
#if defined(__AVX512F__)
  __m512 v = _mm512_castps128_ps512(read<__m128>(from));
  v = _mm512_insertf32x4(v, read<__m128>(from + stride), 1);
  v = _mm512_insertf32x4(v, read<__m128>(from + 2 * stride), 2);
  return _mm512_insertf32x4(v, read<__m128>(from + 3 * stride), 3);
#elif defined(__AVX2__)
  return _mm256_set_m128(read<__m128>(from + stride), read<__m128>(from));
#else
  return read<Vec>(from);
#endif
}

template <class T>
FDDS_INLINE void write_pieces(T* to, [[maybe_unused]] int64_t stride, Vec v) {
#if defined(__AVX512F__)
  write(to, _mm512_castps512_ps128(v));
  write(to + stride, _mm512_extractf32x4_ps(v, 1));
  write(to + 2 * stride, _mm512_extractf32x4_ps(v, 2));
  write(to + 3 * stride, _mm512_extractf32x4_ps(v, 3));
#elif defined(__AVX2__)
  write(to, _mm256_castps256_ps128(v));
  write(to + stride, _mm256_extractf128_ps(v, 1));
#else
  write(to, v);
#endif
}

// ---- Arithmetic

FDDS_INLINE Vec splat(float value) { return value - Vec{}; }

// Keeps the first `count` lanes, and sets the others to `rest`.
FDDS_INLINE Vec first_lanes(Vec v, int count, float rest = 0) {
  static constexpr int32_t kIndex[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kIndex) < count ? v : splat(rest);
}

FDDS_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// `sum + term` in the lanes where a == b, and `sum` in the others.
FDDS_INLINE Vec add_if_equal(Vec sum, Vec a, Vec b, Vec term) {
#if defined(__AVX512F__)
  return _mm512_mask_add_ps(sum, _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ), sum, term);
#else
  return sum + (Vec)((a == b) & (Ints)term);
#endif
}

template <int Distance = kLanes / 2, class Op>
FDDS_INLINE float reduce(Vec v, Op op) {
  if constexpr (Distance == 0) return v[0];
  else return reduce<Distance / 2>(op(v, shuffle<Swap<Distance>>(v, v)), op);
}

FDDS_INLINE float sum_lanes(Vec v) { return reduce(v, [](Vec a, Vec b) { return a + b; }); }
FDDS_INLINE float max_lanes(Vec v) { return reduce(v, [](Vec a, Vec b) { return max(a, b); }); }

FDDS_INLINE Vec sigmoid(Vec z) {
  // exp(-z) = 2^n · exp(r) with |r| <= ln(2) / 2, where the series to r^7 is exact in float32.
  // `max` returns its second argument if either is NaN, so a NaN comes through.
  const Vec t = max(splat(-87), -max(splat(-87), z));
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = t * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vec r = t - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = splat(1.0f / 5040);
  FDDS_UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + term;
  return 1 / (1 + series * (Vec)(((Words)shifted + 127) << 23));
}

// ---- Element types

FDDS_INLINE Words widen(Shorts s) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32((__m256i)s);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)s);
#else
  return __builtin_convertvector(s, Words);
#endif
}

FDDS_INLINE Shorts narrow(Words w) { return __builtin_convertvector(w, Shorts); }

FDDS_INLINE Vec from_half(Shorts s) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)s);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)s);
#else
  Vec v = {};
  for (int i = 0; i < kLanes; ++i) v[i] = Half(s[i], Half::from_bits());
  return v;
#endif
}

FDDS_INLINE Shorts to_half(Vec v) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  Shorts s = {};
  for (int i = 0; i < kLanes; ++i) s[i] = Half(v[i]).x;
  return s;
#endif
}

// Rounds to nearest even, and leaves each result in the low half of its word.
FDDS_INLINE Words to_bfloat16(Vec v) {
  const Words bits = (Words)v;
  return v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
}

FDDS_INLINE Vec load(const float* from) { return read<Vec>(from); }
FDDS_INLINE Vec load(const Half* from) { return from_half(read<Shorts>(from)); }
FDDS_INLINE Vec load(const BFloat16* from) { return (Vec)(widen(read<Shorts>(from)) << 16); }

FDDS_INLINE void store(float* to, Vec v) { write(to, v); }
FDDS_INLINE void store(Half* to, Vec v) { write(to, to_half(v)); }
FDDS_INLINE void store(BFloat16* to, Vec v) {
#if defined(__AVX512BF16__)
  write(to, _mm512_cvtneps_pbh(v));
#else
  write(to, narrow(to_bfloat16(v)));
#endif
}

// Copies fewer than kLanes elements.
template <class T>
FDDS_INLINE void copy_few(T* to, const T* from, int64_t count) {
#if defined(__AVX512F__)
  const __mmask64 bytes = (uint64_t{1} << count * sizeof(T)) - 1;
  _mm512_mask_storeu_epi8(to, bytes, _mm512_maskz_loadu_epi8(bytes, from));
#else
  std::memcpy(to, from, count * sizeof(T));
#endif
}

// These two touch only the `count` elements that are left, which may be none. Other lanes load as zero.
template <class T>
FDDS_INLINE Vec load(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  if (count <= 0) return Vec{};
#if defined(__AVX512F__)
  const __m512i bits = _mm512_maskz_loadu_epi8((uint64_t{1} << count * sizeof(T)) - 1, from);
  return load(reinterpret_cast<const T*>(&bits));
#else
  T padded[kLanes] = {};
  copy_few(padded, from, count);
  return load(padded);
#endif
}

template <class T>
FDDS_INLINE void store(T* to, Vec v, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  if (count <= 0) return;
  T padded[kLanes];
  store(padded, v);
  copy_few(to, padded, count);
}

// Stores past the caches, which saves reading the line first. `to` must be aligned to the bytes stored.
template <class T>
FDDS_INLINE void stream(T* to, Vec v) {
#if defined(__AVX512F__)
  T rounded[kLanes];
  store(rounded, v);
  if constexpr (sizeof(T) == 4) _mm512_stream_si512(reinterpret_cast<__m512i*>(to), read<__m512i>(rounded));
  else _mm256_stream_si256(reinterpret_cast<__m256i*>(to), read<__m256i>(rounded));
#else
  store(to, v);
#endif
}

// Other threads see what was streamed only after this.
FDDS_INLINE void end_streams() {
#if defined(__AVX512F__)
  _mm_sfence();
#endif
}

// Between words that each hold two 16-bit elements and the two vectors of those elements.
template <class T>
FDDS_INLINE void split_pairs(Words pairs, Vec& low, Vec& high) {
  if constexpr (std::is_same_v<T, Half>) low = from_half(narrow(pairs)), high = from_half(narrow(pairs >> 16));
  else low = (Vec)(pairs << 16), high = (Vec)(pairs & 0xffff0000);
}

template <class T>
FDDS_INLINE Words join_pairs(Vec low, Vec high) {
  if constexpr (std::is_same_v<T, Half>) return widen(to_half(low)) | widen(to_half(high)) << 16;
#if defined(__AVX512BF16__)
  const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16);
  return (Words)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(high, low));
#else
  return to_bfloat16(low) | to_bfloat16(high) << 16;
#endif
}

}  // namespace fdds
