// The ways in which a line kernel reads its source. Each gives vectors of the destination's elements:
//   read         from contiguous elements
//   read_finite  the same, but right only if its `Check`, which several reads may share, then says `are_finite`
//   read_lanes   lane l from the elements at `at(l)`
#pragma once

#include "convert.h"
#include "line.h"

namespace restride {
namespace {

template <int kBytes>
struct PlainReader {
  static constexpr Index kSourceBytes = kBytes, kTargetBytes = kBytes;

  struct Check {
    static constexpr bool are_finite() { return true; }
  };

  static RESTRIDE_INLINE Widest::Type read(const Byte* from, CastState&) { return Widest::load(from); }
  static RESTRIDE_INLINE Widest::Type read_finite(const Byte* from, Check&) { return Widest::load(from); }
  template <class At>
  static RESTRIDE_INLINE Widest::Type read_lanes(At at, CastState&) {
    return Widest::load_lanes(at);
  }
};

// A vector of kCount pieces, of which piece i lies at `at(i)`.
template <int kPieceBytes, int kCount, class At>
RESTRIDE_INLINE auto load_pieces(At at) {
  if constexpr (kPieceBytes == kLaneBytes) {
    return Vector<kCount>::load_lanes(at);
  } else if constexpr (kPieceBytes == kLaneBytes / 2) {
    const auto pair = [&](int i) { return _mm_set_epi64x(load_as<long long>(at(i + 1)), load_as<long long>(at(i))); };
    if constexpr (kCount == 2) return pair(0);
    if constexpr (kCount == 4) return _mm256_set_m128i(pair(2), pair(0));
  } else if constexpr (kCount == 1) {
    return Vector<2>::load(at(0));
  } else {
#if RESTRIDE_LANES == 4
    return _mm512_inserti64x4(_mm512_castsi256_si512(Vector<2>::load(at(0))), Vector<2>::load(at(1)), 1);
#endif
  }
}

// The float32 values of one vector of a target of 16 or 32 bits.
template <DType kTarget>
struct Values {
  static constexpr int kParts = 4 / kFormats[kTarget].width_bytes;

  RESTRIDE_INLINE Widest::Type encoded() const {
    if constexpr (kParts == 1) {
      return Widest::Type(parts[0]);
    } else if constexpr (kTarget == kBFloat16) {
      const auto a = Widest::Type(Narrow<kTarget>::rounded(Words(parts[0])));
      const auto b = Widest::Type(Narrow<kTarget>::rounded(Words(parts[1])));
#if RESTRIDE_LANES == 4
      return _mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), _mm512_packus_epi32(a, b));
#else
      return _mm256_permute4x64_epi64(_mm256_packus_epi32(a, b), 0b11'01'10'00);
#endif
    } else {
      Byte halves[2][kWidestBytes / 2];
      store_float16(halves[0], parts[0]);
      store_float16(halves[1], parts[1]);
      return load_pieces<kWidestBytes / 2, 2>([&](int i) { return halves[i]; });
    }
  }

  RESTRIDE_INLINE bool are_finite() const {
    const auto a = SignedWords(Words(parts[0]) & kMagnitude), b = SignedWords(Words(parts[kParts - 1]) & kMagnitude);
    return __builtin_expect(!any_above(a > b ? a : b, finite_limit<kTarget>()), true);
  }

  Floats parts[kParts];
};

// Encodes values of which some are not finite in the target. `sources` has the elements that they came from.
template <DType kTarget>
__attribute__((noinline, cold)) Widest::Type encode_nonfinite(Values<kTarget> values, const Byte* sources,
                                                              CastState& state) {
  Byte result[kWidestBytes];
  Widest::store(result, values.encoded());
  for (int i = 0; i < values.kParts; ++i) {
    const Byte* const from = sources + i * kWordCount * kFormats[state.cast.source].width_bytes;
    mend_nonfinite(values.parts[i], finite_limit<kTarget>(), from, result + i * kWidestBytes / values.kParts, state);
  }
  return Widest::load(result);
}

template <DType kSource, DType kTarget>
struct CastReader {
  static constexpr Index kSourceBytes = kFormats[kSource].width_bytes, kTargetBytes = kFormats[kTarget].width_bytes;
  static constexpr int kParts = Values<kTarget>::kParts, kPieceBytes = kLaneBytes / kTargetBytes * kSourceBytes;

  struct Check {
    RESTRIDE_INLINE bool are_finite() const {
      return __builtin_expect(!any_above(largest, finite_limit<kTarget>()), true);
    }
    SignedWords largest{};
  };

  static RESTRIDE_INLINE Widest::Type read_finite(const Byte* from, Check& check) {
    Values<kTarget> values;
    RESTRIDE_UNROLL
    for (int i = 0; i < kParts; ++i) {
      values.parts[i] = decode<kSource>(from + i * kWordCount * kSourceBytes);
      const auto magnitudes = SignedWords(Words(values.parts[i]) & kMagnitude);
      check.largest = magnitudes > check.largest ? magnitudes : check.largest;
    }
    return values.encoded();
  }

  static RESTRIDE_INLINE Widest::Type read(const Byte* from, CastState& state) {
    Values<kTarget> values;
    RESTRIDE_UNROLL
    for (int i = 0; i < kParts; ++i) values.parts[i] = decode<kSource>(from + i * kWordCount * kSourceBytes);
    return values.are_finite() ? values.encoded() : encode_nonfinite(values, from, state);
  }

  template <class At>
  static RESTRIDE_INLINE Widest::Type read_lanes(At at, CastState& state) {
    constexpr int kLanes = RESTRIDE_LANES / kParts;
    Values<kTarget> values;
    RESTRIDE_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const auto pieces = load_pieces<kPieceBytes, kLanes>([&](int lane) { return at(i * kLanes + lane); });
      values.parts[i] = decode<kSource>(reinterpret_cast<const Byte*>(&pieces));
    }
    if (values.are_finite()) return values.encoded();
    Byte sources[RESTRIDE_LANES][kPieceBytes];
    RESTRIDE_UNROLL
    for (int lane = 0; lane < RESTRIDE_LANES; ++lane) __builtin_memcpy(sources[lane], at(lane), kPieceBytes);
    return encode_nonfinite(values, reinterpret_cast<const Byte*>(sources), state);
  }
};

// The source's bytes for this many of the destination's.
template <class Reader>
constexpr Index source_bytes_for(Index bytes) {
  return std::size_t(bytes) * Reader::kSourceBytes / Reader::kTargetBytes;
}

template <class Reader>
RESTRIDE_INLINE Line read_line(const Byte* from, CastState& state) {
  return Line::of([&](int i) { return Reader::read(from + source_bytes_for<Reader>(i * kWidestBytes), state); });
}

}  // namespace
}  // namespace restride
