// The encoders. Each repeats the arithmetic of its reference, rounding for rounding (see docs/executor.md).
//
// A tile is as many blocks, side by side, as a vector has words. It takes three steps:
//   1. Find each block's extremes. Floats are ordered as their bits are, so this is integer work, and it finds NaN too.
//   2. Compute all the tile's scales in one vector, by the format's `scaling`.
//   3. Read the tile again, now from the cache, and make its `codes`. Meanwhile the next tile is prefetched.
#pragma once

#include "codes.h"

namespace restride {
namespace {

// One word for each block of a tile. Unless a format has `kNeedsSigns`, `high` is the largest magnitude.
struct Extremes {
  Floats low, high;
};

struct Scaling {
  Floats scale;        // What is stored.
  Floats operand;      // What the values are multiplied or divided by.
  Floats offset = {};  // What is added to them or taken from them. It is stored if the format has biases.
};

using Run = Floats[kRunVectors];

template <bool kIsSigned, class Code>
RESTRIDE_INLINE Codes bytes_of(const Run& values, Code code) {
  SignedWords words[kRunVectors];
  RESTRIDE_UNROLL
  for (Index i = 0; i < kRunVectors; ++i) words[i] = code(values[i]);
  return saturated<kIsSigned>(words);
}

template <DType kType>
RESTRIDE_INLINE Floats rounded_to(Floats values) {
  Byte bytes[kWidestBytes];
  encode<kType>(values, bytes);
  return decode<kType>(bytes);
}

// The same in three operations (Veltkamp's splitting), for values that are neither huge nor subnormal in the dtype.
template <DType kType>
RESTRIDE_INLINE Floats shortened_to(Floats values) {
  if constexpr (kType == kFloat32) return values;
  const Floats spread = values * float((1 << (23 - kFormats[kType].mantissa_bits)) + 1);
  return spread - (spread - values);
}

// Whether each is still below zero when it is rounded to the dtype.
template <DType kType>
RESTRIDE_INLINE SignedWords stays_negative(Floats values) {
  // Less one, the bits of the negative floats are the lowest integers, and those of -0 the highest.
  constexpr std::uint32_t kLargestLost = kType == kFloat32 ? 0 : kType == kBFloat16 ? 0x8000 : 0x33000000;
  return SignedWords(Words(values) - (kLargestLost + 1)) < -std::int32_t(kLargestLost + 1);
}

// The code of a magnitude in a float of few bits. Adding a power of two whose last place is worth one step of that
// float rounds it, and leaves the number of steps in the low bits.
template <int kMantissaBits, int kLeastExponent>
RESTRIDE_INLINE SignedWords small_float(Floats magnitudes, float largest) {
  constexpr int kDropped = 23 - kMantissaBits, kLeast = (127 + kLeastExponent) << 23;
  const auto clamped = Floats(smaller(SignedWords(magnitudes), SignedWords(splat(largest))));
  const SignedWords power = larger(SignedWords(Words(clamped) & kInfinity), SignedWords{} + kLeast);
  const SignedWords base = power + (kDropped << 23);
  return (SignedWords(clamped + Floats(base)) - base) + ((power - kLeast) >> kDropped);
}

RESTRIDE_INLINE SignedWords e4m3(Floats values) { return small_float<3, -6>(magnitude(values), 448); }

// The defaults of a format.
template <DType kType>
struct Plain {
  static constexpr DType kValues = kType, kScales = kType;
  static constexpr Index kColumns = 0;  // Of a block, if they are always the same.
  static constexpr Index kBits = 8;
  static constexpr bool kNeedsSigns = false, kHasBiases = false, kIsGguf = false;
};

// compressed-tensors computes in the weight's dtype, and a scale of zero becomes that dtype's epsilon.
template <DType kType>
RESTRIDE_INLINE Scaling symmetric_scaling(Floats largest, float largest_code) {
  const Floats scale = rounded_to<kType>(largest / largest_code);
  const Floats nonzero = scale == 0 ? splat(1.0f / (1 << kFormats[kType].mantissa_bits)) : scale;
  return {nonzero, nonzero};
}

template <DType kType>
struct Fp8Block : Plain<kType> {
  static constexpr DType kScales = kFloat32;
  static RESTRIDE_INLINE Scaling scaling(Extremes block) {
    const Floats multiplier = block.high > 0 ? 1 / block.high * 448 : splat(1);
    return {1 / multiplier, multiplier};
  }
  // Under about 1.3e-36 the multiplier is infinite and the scale 0. The reference then makes NaN of a zero, and this
  // 448.
  static RESTRIDE_INLINE Codes codes(const Run& values, Floats multiplier, Floats) {
    const Codes signs = bytes_of<true>(values, [](Floats x) RESTRIDE_LAMBDA { return SignedWords(x); });
    return (signs & 0x80) | bytes_of<true>(values, [&](Floats x) RESTRIDE_LAMBDA { return e4m3(x * multiplier); });
  }
};

template <DType kType>
struct Fp8Row : Plain<kType> {
  static RESTRIDE_INLINE Scaling scaling(Extremes row) { return symmetric_scaling<kType>(row.high, 448); }
  static RESTRIDE_INLINE Codes codes(const Run& values, Floats scale, Floats) {
    return bytes_of<false>(values, [&](Floats x) RESTRIDE_LAMBDA {
      return e4m3(shortened_to<kType>(x / scale)) | (stays_negative<kType>(x / scale) & 0x80);
    });
  }
};

template <DType kType>
struct Int4 : Plain<kType> {
  static constexpr Index kBits = 4;
  static RESTRIDE_INLINE Scaling scaling(Extremes block) { return symmetric_scaling<kType>(block.high, 7.5f); }
  static RESTRIDE_INLINE Codes codes(const Run& values, Floats scale, Floats) {
    return bytes_of<false>(values, [&](Floats x) RESTRIDE_LAMBDA {
      return smaller(nearest(shortened_to<kType>(x / scale)), SignedWords{} + 7) + 8;
    });
  }
};

template <DType kType>
struct Mxfp4 : Plain<kType> {
  static constexpr DType kScales = kUint8;
  static constexpr Index kColumns = 32, kBits = 4;
  static RESTRIDE_INLINE Scaling scaling(Extremes block) {
    // The exponent goes up from a mantissa of 1.75, but not past the dtype's last, where the reference breaks down.
    const auto exponent = SignedWords((Words(block.high) + (1 << 21)) >> 23);
    SignedWords byte = larger(smaller(exponent, SignedWords{} + 127 + kFormats[kType].bias) - 2, SignedWords{});
    // The reference reads the exponent of a subnormal float16 as it is stored, and makes a scale of 1 if that is zero.
    if constexpr (kType == kFloat16) byte = block.high < 0x1.8p-15f ? 127 : larger(byte, SignedWords{} + 111);
    return {Floats(byte), Floats((254 - byte) << 23)};
  }
  static RESTRIDE_INLINE Codes codes(const Run& values, Floats multiplier, Floats) {
    return bytes_of<false>(values, [&](Floats x) RESTRIDE_LAMBDA {
      return small_float<1, 0>(magnitude(x * multiplier), 6) | (stays_negative<kType>(x * multiplier) & 8);
    });
  }
};

template <DType kType, int kCodeBits>
struct Mlx : Plain<kType> {
  static constexpr Index kBits = kCodeBits;
  static constexpr int kLargestCode = (1 << kBits) - 1;
  static constexpr bool kNeedsSigns = true, kHasBiases = true;
  // The extreme of larger magnitude gets the code 0, and the step is adjusted so that zero has a code too.
  static RESTRIDE_INLINE Scaling scaling(Extremes block) {
    const Floats step = larger((block.high - block.low) / float(kLargestCode), splat(1e-7f));
    const SignedWords starts_low = magnitude(block.low) > magnitude(block.high);
    const Floats edge = starts_low ? block.low : block.high, signed_step = starts_low ? step : -step;
    const Floats ratio = edge / signed_step, size = magnitude(ratio);
    const Floats steps = with_sign(size < 0x1p23f ? size + 0x1p23f - 0x1p23f : size, ratio);
    const Floats scale = steps != 0 ? edge / steps : signed_step;
    return {scale, scale != 0 ? scale : splat(1), steps != 0 ? edge : Floats{}};
  }
  static RESTRIDE_INLINE Codes codes(const Run& values, Floats scale, Floats bias) {
    return bytes_of<false>(values, [&](Floats x) RESTRIDE_LAMBDA {
      const SignedWords code = nearest((x - bias) / scale);
      return kBits == 8 ? code : smaller(code, SignedWords{} + kLargestCode);
    });
  }
};

// ggml multiplies by the reciprocal of the unrounded scale. Where that overflows, its codes are 0, as these are.
template <DType kType>
struct Gguf : Plain<kType> {
  static constexpr DType kScales = kFloat16;
  static constexpr Index kColumns = kGgufColumns;
  static constexpr bool kIsGguf = true;
  static RESTRIDE_INLINE Scaling with_scale(Floats scale) {
    const SignedWords is_finite = magnitude(1 / scale) < __builtin_inff();
    return {scale, is_finite ? 1 / scale : Floats{}, (is_finite | (scale == 0)) ? splat(8.5f) : Floats{}};
  }
};

template <DType kType>
struct Q8 : Gguf<kType> {
  static RESTRIDE_INLINE Scaling scaling(Extremes block) { return Q8::with_scale(block.high / 127); }
  // Adding the float just under a half, and truncating, rounds halves away from zero.
  static RESTRIDE_INLINE Codes codes(const Run& values, Floats multiplier, Floats) {
    return bytes_of<true>(values, [&](Floats x) RESTRIDE_LAMBDA {
      return __builtin_convertvector(x * multiplier + with_sign(splat(0x1.fffffep-2f), x), SignedWords);
    });
  }
};

template <DType kType>
struct Q4 : Gguf<kType> {
  static constexpr Index kBits = 4;
  static constexpr bool kNeedsSigns = true;
  static RESTRIDE_INLINE Scaling scaling(Extremes block) {
    return Q4::with_scale((-block.low > block.high ? block.low : block.high + 0.0f) * -0.125f);
  }
  static RESTRIDE_INLINE Codes codes(const Run& values, Floats multiplier, Floats offset) {
    return bytes_of<false>(values, [&](Floats x) RESTRIDE_LAMBDA {
      return smaller(__builtin_convertvector(x * multiplier + offset, SignedWords), SignedWords{} + 15);
    });
  }
};

// Word i of the result is one of a pair that lies kDistance apart: in `a` if i lacks that bit, and else in `b`.
template <int kDistance, bool kIsSecond, int... kWords>
RESTRIDE_INLINE SignedWords one_of_pairs(SignedWords a, SignedWords b, std::integer_sequence<int, kWords...>) {
#define RESTRIDE_PLACES \
  ((kWords & kDistance ? kWordCount : 0) + (kIsSecond ? kWords | kDistance : kWords & ~kDistance))...
#ifdef __clang__
  return __builtin_shufflevector(a, b, RESTRIDE_PLACES);
#else
  return __builtin_shuffle(a, b, SignedWords{RESTRIDE_PLACES});
#endif
#undef RESTRIDE_PLACES
}

// Word i of the result is the largest word of vector i. Each round halves the number of vectors.
template <int kCount = kWordCount>
RESTRIDE_INLINE SignedWords largest_of_each(const SignedWords* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr auto kAll = std::make_integer_sequence<int, kWordCount>();
    const SignedWords a = largest_of_each<kCount / 2>(vectors), b = largest_of_each<kCount / 2>(vectors + kCount / 2);
    return larger(one_of_pairs<kCount / 2, false>(a, b, kAll), one_of_pairs<kCount / 2, true>(a, b, kAll));
  }
}

struct Tile {
  const Byte* values;
  Index step_bytes, rows, columns, block_columns;
  Index ahead_bytes;  // From a value to the one that is prefetched beside it.
};

template <class Format>
RESTRIDE_INLINE Extremes extremes_of(const Tile& tile) {
  constexpr DType kType = Format::kValues;
  constexpr Index kBytes = kWidth<kType>;
  using Key = std::conditional_t<kBytes == 2, std::int16_t, std::int32_t>;
  using Keys = typename Packed<Key>::Type;
  constexpr Key kUnsigned = kMagnitude >> (32 - 8 * kBytes);
  // A key is a float's bits, with a negative one's magnitude inverted. The complement of a key is that of -x.
  const auto key_of = [](auto bits, int sign_bit) RESTRIDE_LAMBDA { return bits ^ ((bits >> sign_bit) & kUnsigned); };
  SignedWords highs[kWordCount], negated_lows[kWordCount];
  RESTRIDE_UNROLL
  for (Index i = 0; i < kWordCount; ++i) highs[i] = negated_lows[i] = SignedWords{};
  for (Index row = 0; row < tile.rows; ++row) {
    for (Index block = 0, column = 0; column < tile.columns; ++block, column += tile.block_columns) {
      Keys high = Format::kNeedsSigns ? Keys{} + Key(~kUnsigned) : Keys(highs[block]), low = Keys{} + kUnsigned;
      const Index columns = Format::kColumns ? Format::kColumns : smaller(tile.block_columns, tile.columns - column);
      const Byte* from = tile.values + row * tile.step_bytes + column * kBytes;
      for_each_vector<Keys>(from, columns * kBytes, [&](Keys bits) RESTRIDE_LAMBDA {
        const Keys keys = Format::kNeedsSigns ? key_of(bits, 8 * kBytes - 1) : bits & kUnsigned;
        high = larger(high, keys), low = smaller(low, keys);
      });
      highs[block] = SignedWords(high);
      if constexpr (Format::kNeedsSigns) negated_lows[block] = SignedWords(~low);
    }
  }
  const auto floats_of = [&](SignedWords* vectors) RESTRIDE_LAMBDA {
    if constexpr (kBytes == 4) {
      return Floats(key_of(largest_of_each(vectors), 31));
    } else {
      RESTRIDE_UNROLL
      for (Index i = 0; i < kWordCount; ++i) vectors[i] = larger(vectors[i], SignedWords(Words(vectors[i]) << 16));
      const Words bits = Words(key_of(largest_of_each(vectors) >> 16, 15)) & 0xffff;
      return kType == kBFloat16 ? Floats(bits << 16) : Narrow<kFloat16>::decode(bits);
    }
  };
  return {Format::kNeedsSigns ? -floats_of(negated_lows) : Floats{}, floats_of(highs)};
}

// Where a block holds both x and -x as its extremes, Q4_0 takes the one that comes first.
template <DType kType>
RESTRIDE_INLINE void keep_first_extremes(const Tile& tile, Extremes& extremes) {
  const SignedWords is_tied = (extremes.high == -extremes.low) & (extremes.high > 0);
  if (!any_above(is_tied & 1, 0)) return;
  for (Index block = 0; block < kWordCount; ++block) {
    if (!is_tied[block]) continue;
    float values[kGgufColumns];
    for (Index i = 0; i < kGgufColumns; i += kWordCount) {
      store_as(values + i, decode<kType>(tile.values + (block * kGgufColumns + i) * kWidth<kType>));
    }
    Index first = 0;
    while (first < kGgufColumns - 1 && __builtin_fabsf(values[first]) != extremes.high[block]) ++first;
    if (values[first] < 0) extremes.high[block] = 0;
  }
}

template <class Format>
RESTRIDE_INLINE void encode_run(const Byte* from, Floats operand, Floats offset, Byte* to) {
  Run values;
  RESTRIDE_UNROLL
  for (Index i = 0; i < kRunVectors; ++i) {
    values[i] = load_floats<Format::kValues>(from + i * kWordCount * kWidth<Format::kValues>);
  }
  const Codes codes = Format::codes(values, operand, offset);
  if constexpr (Format::kBits == 8) {
    store_as(to, codes);
  } else if constexpr (Format::kIsGguf) {  // Code j shares its byte with code j + 16.
    const auto* halves = reinterpret_cast<const Byte*>(&codes);
    store_as(to, load_as<LaneHalves>(halves) | load_as<LaneHalves>(halves + kLaneBytes) << 4);
  } else {
    const auto pairs = Packed<std::uint16_t, kRunColumns>::Type(codes);
    store_as(to, __builtin_convertvector(pairs | pairs >> 4, Lane::Type));
  }
}

// The last columns of a block, if they are fewer than a run.
template <class Format>
__attribute__((noinline)) void encode_short_run(const Byte* from, Index columns, float operand, Byte* to) {
  Byte values[kRunColumns * kWidth<Format::kValues>] = {}, codes[kRunColumns];
  __builtin_memcpy(values, from, columns * kWidth<Format::kValues>);
  encode_run<Format>(values, splat(operand), Floats{}, codes);
  __builtin_memcpy(to, codes, columns * Format::kBits / 8);
}

template <DType kType>
RESTRIDE_INLINE void store_scales(Floats scales, Index count, Byte* to) {
  Byte bytes[kWidestBytes];
  if constexpr (kType == kUint8) {
    store_narrowed<1>(bytes, Words(scales));
  } else {
    encode<kType>(scales, bytes);
  }
  constexpr Index kBytes = kWidth<kType>;
  count == kWordCount ? __builtin_memcpy(to, bytes, kWordCount * kBytes) : __builtin_memcpy(to, bytes, count * kBytes);
}

template <class Format>
RESTRIDE_INLINE Faults encode_tile(const Tile& tile, Index blocks, Rows codes, Byte* scales, Byte* biases) {
  constexpr Index kBytes = kWidth<Format::kValues>, kRunBytes = kRunColumns * Format::kBits / 8;
  Extremes extremes = extremes_of<Format>(tile);
  if (any_beyond(extremes.high) || any_beyond(extremes.low)) return kNotFinite;
  if constexpr (Format::kIsGguf && Format::kNeedsSigns) keep_first_extremes<Format::kValues>(tile, extremes);

  const Scaling scaling = Format::scaling(extremes);
  if constexpr (Format::kScales != kUint8) {
    if (any_beyond<Format::kScales>(scaling.scale)) return kOverflow;
  }
  Byte inner_scales[kWidestBytes];
  store_scales<Format::kScales>(scaling.scale, Format::kIsGguf ? kWordCount : blocks,
                                Format::kIsGguf ? inner_scales : scales);
  if constexpr (Format::kHasBiases) store_scales<Format::kScales>(scaling.offset, blocks, biases);

  float operands[kWordCount], offsets[kWordCount];
  store_as(operands, scaling.operand), store_as(offsets, scaling.offset);
  for (Index row = 0; row < tile.rows; ++row) {
    const Byte* from = tile.values + row * tile.step_bytes;
    Byte* to = codes.data + row * codes.step_bytes;
    for (Index block = 0; block < blocks; ++block) {
      if constexpr (Format::kIsGguf) __builtin_memcpy(to, inner_scales + 2 * block, 2), to += 2;
      const Floats operand = splat(operands[block]), offset = splat(offsets[block]);
      Index left =
          Format::kColumns ? Format::kColumns : smaller(tile.block_columns, tile.columns - block * tile.block_columns);
      for (; left >= kRunColumns; left -= kRunColumns, from += kRunColumns * kBytes, to += kRunBytes) {
        for (Index i = 0; i < kRunColumns * kBytes; i += kLineBytes) prefetch(from, tile.ahead_bytes + i);
        encode_run<Format>(from, operand, offset, to);
      }
      if (left) {
        // A whole run may reach into the next block, which then writes its own codes over these.
        prefetch(from, tile.ahead_bytes);
        const bool has_room = (block + 2) * tile.block_columns <= tile.columns;
        has_room ? encode_run<Format>(from, operand, offset, to)
                 : encode_short_run<Format>(from, left, operands[block], to);
        from += left * kBytes, to += left * Format::kBits / 8;
      }
    }
  }
  return 0;
}

template <class Format>
Faults encode_as(const Encoding& call, Index begin, Index end) {
  constexpr Index kBytes = kWidth<Format::kValues>, kScaleBytes = kWidth<Format::kScales>, kLeastAheadBytes = 4096;
  const Index block_columns = Format::kColumns ? Format::kColumns : call.block_columns;
  const Index tile_columns = kWordCount * block_columns, step_bytes = call.values.step_bytes;
  const Index block_bytes = block_columns * Format::kBits / 8 + (Format::kIsGguf ? 2 : 0);
  // Rows without gaps are one long row, so that only the last tile is short.
  const bool is_one_row = call.block_rows == 1 && step_bytes == call.columns * kBytes && call.encoder != kFp8Row;
  const Index columns = is_one_row ? call.columns * (end - begin) : call.columns;
  Faults faults = 0;
  for (Index row = begin; row < (is_one_row ? begin + 1 : end); row += call.block_rows) {
    const Index rows = Format::kColumns ? 1 : smaller(call.block_rows, end - row), scales_row = row / call.block_rows;
    for (Index column = 0, block = 0; column < columns; column += tile_columns, block += kWordCount) {
      const Index left = columns - column;
      Tile tile{call.values.data + row * step_bytes + column * kBytes,
                step_bytes,
                rows,
                smaller(tile_columns, left),
                block_columns,
                larger(tile_columns * kBytes, kLeastAheadBytes)};
      if (!is_one_row)
        tile.ahead_bytes = left > tile_columns ? tile_columns * kBytes : rows * step_bytes - column * kBytes;
      const auto at = [&](Rows matrix) RESTRIDE_LAMBDA {
        return matrix.data ? matrix.data + scales_row * matrix.step_bytes + block * kScaleBytes : nullptr;
      };
      const Rows codes{call.codes.data + row * call.codes.step_bytes + block * block_bytes, call.codes.step_bytes};
      const Index blocks = left >= tile_columns ? kWordCount : (left + block_columns - 1) / block_columns;
      faults |= encode_tile<Format>(tile, blocks, codes, at(call.scales), at(call.biases));
    }
  }
  return faults;
}

Faults encode_rows(const Encoding& call, Index begin, Index end) {
  return with_dtype(call.dtype, [&](auto dtype) {
    constexpr DType kType = decltype(dtype)::value;
    constexpr Faults (*kEncoders[kEncoderCount])(const Encoding&, Index, Index) = {
        encode_as<Fp8Block<kType>>, encode_as<Fp8Row<kType>>, encode_as<Int4<kType>>, encode_as<Mxfp4<kType>>,
        encode_as<Mlx<kType, 4>>,   encode_as<Mlx<kType, 8>>, encode_as<Q8<kType>>,   encode_as<Q4<kType>>};
    return kEncoders[call.encoder](call, begin, end);
  });
}

}  // namespace
}  // namespace restride
