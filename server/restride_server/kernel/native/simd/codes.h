// What the encoders and the decoder share, and all that they need of an instruction set beyond words.h.
#pragma once

#include "codec_kernels.h"
#include "convert.h"

#define RESTRIDE_LAMBDA __attribute__((always_inline))

namespace restride {
namespace {

template <class Item, int kBytes = kWidestBytes>
struct Packed {
  typedef Item Type __attribute__((vector_size(kBytes)));
};

using Halves = Packed<std::uint16_t>::Type;
using Lane = Vector<1>;
using LaneHalves = Packed<std::uint16_t, kLaneBytes>::Type;

// An encoder makes a run of codes at a time, one in each byte.
constexpr Index kRunColumns = 32, kRunVectors = kRunColumns / kWordCount;
using Codes = Packed<Byte, kRunColumns>::Type;

#if defined(__SSSE3__) || defined(__aarch64__)
constexpr bool kHasFastShuffle = true;
#else
constexpr bool kHasFastShuffle = false;
#endif

template <DType kType>
constexpr Index kWidth = kFormats[kType].width_bytes;

template <class Value>
RESTRIDE_INLINE Value larger(Value a, Value b) {
  return a > b ? a : b;
}
template <class Value>
RESTRIDE_INLINE Value smaller(Value a, Value b) {
  return a < b ? a : b;
}

RESTRIDE_INLINE Floats splat(float value) { return value - Floats{}; }
RESTRIDE_INLINE Floats magnitude(Floats values) { return Floats(Words(values) & kMagnitude); }
RESTRIDE_INLINE Floats with_sign(Floats magnitudes, Floats signs) {
  return Floats(Words(magnitudes) | (Words(signs) & ~kMagnitude));
}

// Whether any is NaN, infinite, or too large for the dtype.
template <DType kType = kFloat32>
RESTRIDE_INLINE bool any_beyond(Floats values) {
  return any_above(SignedWords(magnitude(values)), finite_limit<kType>());
}

// Calls `body` with the dtype as a constant.
template <class Body>
RESTRIDE_INLINE auto with_dtype(DType dtype, Body body) {
  if (dtype == kFloat32) return body(std::integral_constant<DType, kFloat32>());
  if (dtype == kBFloat16) return body(std::integral_constant<DType, kBFloat16>());
  return body(std::integral_constant<DType, kFloat16>());
}

template <DType kType>
RESTRIDE_INLINE Floats load_floats(const Byte* from) {
#if RESTRIDE_LANES == 2
  if constexpr (kType == kBFloat16) {  // One shuffle, in place of a widening and a shift.
    constexpr Words kPlaces = {0x1008080, 0x3028080, 0x5048080, 0x7068080, 0x9088080, 0xb0a8080, 0xd0c8080, 0xf0e8080};
    return Floats(Widest::shuffle(Widest::repeat(from), Widest::Type(kPlaces)));
  }
#endif
  return decode<kType>(from);
}

// Rounds to the nearest integer, ties to even.
RESTRIDE_INLINE SignedWords nearest(Floats values) {
#if RESTRIDE_LANES == 2
  return SignedWords(_mm256_cvtps_epi32(values));
#else
  return SignedWords(Words(values + 0x1.8p23f) - 0x4b400000);  // Right below 2^22.
#endif
}

// Clamps each word of a run to a signed or an unsigned byte.
template <bool kIsSigned>
RESTRIDE_INLINE Codes saturated(const SignedWords (&words)[kRunVectors]) {
#if RESTRIDE_LANES == 2
  const __m256i a = _mm256_packs_epi32(__m256i(words[0]), __m256i(words[1]));
  const __m256i b = _mm256_packs_epi32(__m256i(words[2]), __m256i(words[3]));
  const __m256i bytes = kIsSigned ? _mm256_packs_epi16(a, b) : _mm256_packus_epi16(a, b);
  return Codes(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#elif RESTRIDE_LANES == 4
  const auto lane = [](SignedWords w) RESTRIDE_LAMBDA {
    return kIsSigned ? _mm512_cvtsepi32_epi8(__m512i(w)) : _mm512_cvtusepi32_epi8(__m512i(larger(w, SignedWords{})));
  };
  return Codes(_mm256_set_m128i(lane(words[1]), lane(words[0])));
#else
  const auto lane = [](const SignedWords* w) RESTRIDE_LAMBDA {
#if defined(__x86_64__)
    const __m128i a = _mm_packs_epi32(__m128i(w[0]), __m128i(w[1])), b = _mm_packs_epi32(__m128i(w[2]), __m128i(w[3]));
    return Lane::Type(kIsSigned ? _mm_packs_epi16(a, b) : _mm_packus_epi16(a, b));
#elif defined(__aarch64__)
    const int16x8_t a = vqmovn_high_s32(vqmovn_s32(int32x4_t(w[0])), int32x4_t(w[1]));
    const int16x8_t b = vqmovn_high_s32(vqmovn_s32(int32x4_t(w[2])), int32x4_t(w[3]));
    return kIsSigned ? Lane::Type(vqmovn_high_s16(vqmovn_s16(a), b)) : Lane::Type(vqmovun_high_s16(vqmovun_s16(a), b));
#else
    Lane::Type bytes{};
    for (int i = 0; i < kLaneBytes; ++i)
      bytes[i] = smaller(larger(w[i / 4][i % 4], -128 * kIsSigned), 255 >> kIsSigned);
    return bytes;
#endif
  };
  const Lane::Type lanes[] = {lane(words), lane(words + 4)};
  return load_as<Codes>(lanes);
#endif
}

// Stores one vector of any size. To bypass the cache, `to` must be a multiple of a lane's size.
template <class Value>
RESTRIDE_INLINE void store_vector(Byte* to, Value value, bool is_nontemporal) {
  using V = Vector<sizeof(Value) / kLaneBytes>;
  const bool is_aligned = sizeof value == kLaneBytes || reinterpret_cast<std::uintptr_t>(to) % sizeof value == 0;
  if (__builtin_expect(is_nontemporal & is_aligned, true)) return V::store_nontemporal(to, typename V::Type(value));
  if (!is_nontemporal) return store_as(to, value);
  RESTRIDE_UNROLL
  for (std::size_t i = 0; i < sizeof value; i += kLaneBytes) {
    Lane::store_nontemporal(to + i, Lane::load(reinterpret_cast<const Byte*>(&value) + i));
  }
}

constexpr Index kStepVectors = kStepColumns / kWordCount;

// Rounds and stores the values of one step of the decoder.
template <DType kType>
RESTRIDE_INLINE void store_floats(Byte* to, const Floats (&values)[kStepVectors], bool is_nontemporal) {
#if RESTRIDE_LANES == 2
  if constexpr (kType == kBFloat16) {
    // With the floats' halves apart, one rounding serves both vectors. It goes up if the low half, with the last bit of
    // the high one joined to it, is above 0x8000.
    constexpr Words kLowFirst = {0x5040100, 0xd0c0908, 0x7060302, 0xf0e0b0a,
                                 0x5040100, 0xd0c0908, 0x7060302, 0xf0e0b0a};
    const __m256i a = Widest::shuffle(__m256i(values[0]), __m256i(kLowFirst));
    const __m256i b = Widest::shuffle(__m256i(values[1]), __m256i(kLowFirst));
    const auto low = Halves(Widest::zip_low<8>(a, b)), high = Halves(Widest::zip_high<8>(a, b));
    const auto rounded = __m256i(high - Halves(_mm256_cmpgt_epi16(__m256i((low | (high & 1)) ^ 0x8000), __m256i{})));
    return store_vector(to, _mm256_permute4x64_epi64(rounded, 0xd8), is_nontemporal);
  }
#endif
  constexpr Index kBytes = kWordCount * kWidth<kType>;
  RESTRIDE_UNROLL
  for (Index i = 0; i < kStepVectors; ++i) {
    if constexpr (kBytes < kLaneBytes) {
      encode<kType>(values[i], to + i * kBytes);
    } else {
      typename Packed<Byte, kBytes>::Type bytes;
      encode<kType>(values[i], reinterpret_cast<Byte*>(&bytes));
      store_vector(to + i * kBytes, bytes, is_nontemporal);
    }
  }
}

// Calls `take` with vectors that cover the bytes. They may overlap, and zeros fill one that is short.
template <class Value, class Take>
RESTRIDE_INLINE void for_each_vector(const Byte* from, Index size_bytes, Take take) {
  constexpr Index kBytes = sizeof(Value);
  if (__builtin_expect(size_bytes < kBytes, false)) {
    Value padded{};
    size_bytes == kBytes / 2 ? __builtin_memcpy(&padded, from, kBytes / 2)
                             : __builtin_memcpy(&padded, from, size_bytes);
    return take(padded);
  }
  _Pragma("GCC unroll 8")
  for (Index i = 0; i < size_bytes - kBytes; i += kBytes) take(load_as<Value>(from + i));
  take(load_as<Value>(from + size_bytes - kBytes));
}

// Takes an integer, because the address may lie outside every array.
RESTRIDE_INLINE void prefetch(const Byte* near, Index distance_bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(near) + distance_bytes), 0, 2);
}

}  // namespace
}  // namespace restride
