// The arithmetic of a cast, a vector at a time.
//
// Every source but float64 is exact in float32, so a cast is two halves: `decode` to float32 and `encode` from it.
// Both are right only for values that are finite in the target. One comparison per vector finds the others, and scalar
// code then overwrites them (see nonfinite.h). That comparison is also the overflow check.
//
// Rounding to nearest even is an integer addition. To drop the low n bits of a float, add 2^(n-1) - 1, and 1 more if
// the lowest bit that stays is set. A carry out of the mantissa raises the exponent, as it should.
//
// Example: 0x3f818000 lies halfway between the bfloat16 values 0x3f81 and 0x3f82. Its bit 16 is set, so
// 0x3f818000 + 0x7fff + 1 = 0x3f820000, and the result is the even 0x3f82.
#pragma once

#include "../nonfinite.h"
#include "kernels.h"
#include "words.h"

namespace restride {
namespace {

using Doubles = VectorOf<double>::Type;

constexpr std::uint32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;

// A float of 8 or 16 bits, in terms of the bits of a float32.
template <DType kType>
struct Narrow {
  static constexpr Format kFormat = kFormats[kType];
  static constexpr int kDroppedBits = 23 - kFormat.mantissa_bits, kSignShift = 32 - 8 * kFormat.width_bytes;
  static constexpr std::uint32_t kLargestCode = kFormat.largest_code, kRebias = (127 - kFormat.bias) << 23;
  static constexpr std::uint32_t kSmallestNormal = kRebias + (1 << 23);
  // The float32 whose last place is worth one subnormal step. Adding it makes the processor round to such steps.
  static constexpr std::uint32_t kSubnormalBase = kSmallestNormal + (kDroppedBits << 23);
  // The largest magnitude that rounds to a finite value.
  static constexpr std::uint32_t kLimit =
      (kLargestCode << kDroppedBits) + kRebias + (1 << (kDroppedBits - 1)) - kLargestCode % 2;

  static RESTRIDE_INLINE Words rounded(Words bits) {
    return (bits + ((1 << (kDroppedBits - 1)) - 1) + (bits >> kDroppedBits & 1)) >> kDroppedBits;
  }

  static RESTRIDE_INLINE Floats decode(Words code) {
    const Words sign = code << kSignShift & ~kMagnitude, magnitude = code & (kMagnitude >> kSignShift);
    const Words normal = (magnitude << kDroppedBits) + kRebias, base = Words{} + kSubnormalBase;
    const Words subnormal = Words(Floats(base + magnitude) - Floats(base));
    const Words nonfinite = normal | kInfinity;
    const Words finite = SignedWords(magnitude) < (1 << kFormat.mantissa_bits) ? subnormal : normal;
    return Floats(sign | (SignedWords(magnitude) > int(kLargestCode) ? nonfinite : finite));
  }

  static RESTRIDE_INLINE Words encode(Floats value) {
    const Words magnitude = Words(value) & kMagnitude, base = Words{} + kSubnormalBase;
    const Words subnormal = Words(Floats(magnitude) + Floats(base)) - base;
    const Words code = SignedWords(magnitude) < int(kSmallestNormal) ? subnormal : rounded(magnitude - kRebias);
    return (Words(value) & ~kMagnitude) >> kSignShift | (code & (kMagnitude >> kSignShift));
  }
};

// Rounds toward zero, and sets the last bit if anything was lost. Rounding that again, to at least two bits fewer,
// gives what one rounding of the float64 would.
RESTRIDE_INLINE Floats round_to_odd(const Byte* from) {
  typedef std::uint64_t Longs __attribute__((vector_size(sizeof(Doubles))));
  constexpr std::uint64_t kLost = (1 << 29) - 1;
  Longs bits;
  __builtin_memcpy(&bits, from, sizeof bits);
  bits = (bits | ((bits & kLost) + kLost)) & ~kLost;
  // Below 2^-126 a float32 has fewer bits, and the conversion would round once more. There a bfloat16 keeps at most
  // 6 bits of the mantissa, so all but the first 9 can be folded away.
  constexpr std::uint64_t kLostIfTiny = (std::uint64_t{1} << 43) - 1, kTiny = std::uint64_t{1023 - 126} << 52;
  const Longs lost = (0 - (((bits << 1 >> 1) - kTiny) >> 63)) & kLostIfTiny;
  bits = (bits | ((bits & lost) + lost)) & ~lost;
  return __builtin_convertvector(Doubles(bits), Floats);
}

template <DType kSource>
RESTRIDE_INLINE Floats decode(const Byte* from) {
  if constexpr (kSource == kFloat64) {
    Doubles doubles;
    __builtin_memcpy(&doubles, from, sizeof doubles);
    return __builtin_convertvector(doubles, Floats);
  } else if constexpr (kSource == kFloat32) {
    return load_as<Floats>(from);
  } else if constexpr (kSource == kBFloat16) {
    return Floats(Words(load_widened<std::uint16_t>(from)) << 16);
#ifdef RESTRIDE_HAS_FLOAT16
  } else if constexpr (kSource == kFloat16) {
    return load_float16(from);
#endif
  } else {
    using Unsigned = std::conditional_t<kFormats[kSource].width_bytes == 1, std::uint8_t, std::uint16_t>;
    using Integer = std::conditional_t<kSource == kInt8 || kSource == kInt16, std::make_signed_t<Unsigned>, Unsigned>;
    const SignedWords words = load_widened<Integer>(from);
    if constexpr (kSource < kTargetCount) {
      return Narrow<kSource>::decode(Words(words));
    } else {
      return __builtin_convertvector(words, Floats);
    }
  }
}

template <DType kTarget>
RESTRIDE_INLINE void encode(Floats value, Byte* to) {
  if constexpr (kTarget == kFloat64) {
    store_as(to, __builtin_convertvector(value, Doubles));
  } else if constexpr (kTarget == kFloat32) {
    store_as(to, value);
  } else if constexpr (kTarget == kBFloat16) {
    store_narrowed<2>(to, Narrow<kBFloat16>::rounded(Words(value)));
#ifdef RESTRIDE_HAS_FLOAT16
  } else if constexpr (kTarget == kFloat16) {
    store_float16(to, value);
#endif
  } else {
    store_narrowed<kFormats[kTarget].width_bytes>(to, Narrow<kTarget>::encode(value));
  }
}

// The largest float32 magnitude that is finite in the target.
template <DType kTarget>
constexpr std::int32_t finite_limit() {
  if constexpr (kFormats[kTarget].width_bytes < 4) {
    return Narrow<kTarget>::kLimit;
  } else {
    return kInfinity - 1;
  }
}

[[maybe_unused]] __attribute__((noinline, cold)) void mend_nonfinite(Floats values, std::int32_t limit,
                                                                     const Byte* from, Byte* to, CastState& state) {
  const Index source_bytes = kFormats[state.cast.source].width_bytes;
  const Index target_bytes = kFormats[state.cast.target].width_bytes;
  const SignedWords magnitudes = SignedWords(Words(values) & kMagnitude);
  for (Index i = 0; i < kWordCount; ++i) {
    if (magnitudes[i] <= limit) continue;
    state.is_refused |= cast_nonfinite(state.cast, from + i * source_bytes, values[i], to + i * target_bytes);
  }
}

}  // namespace
}  // namespace restride
