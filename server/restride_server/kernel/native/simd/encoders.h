// The encoders. Each repeats the arithmetic of its reference, rounding for rounding (see docs/quantized.md).
//
// A tile is as many blocks, side by side, as a vector has words, and a strip is a few tiles. A strip takes three steps:
//   1. Find each block's extremes. Floats are ordered as their bits are, so this is integer work, and it finds NaN too.
//   2. Compute each tile's scales in one vector, by the format's `scaling`. The tiles' divisions overlap.
//   3. Read the strip again, now from the cache, and make its `codes`. Meanwhile the next strip is prefetched.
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

// The defaults of a format. Codes of 4 bits may come out above 15, and are then clamped.
template <DType kType>
struct Plain {
  static constexpr DType kValues = kType, kScales = kType;
  static constexpr Index kColumns = 0;  // Of a block, if they are always the same.
  static constexpr Index kBits = 8;
  static constexpr bool kNeedsSigns = false, kHasBiases = false, kIsGguf = false, kIsTall = false, kIsE4M3 = false;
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
  static constexpr bool kIsTall = true, kIsE4M3 = true;
  static constexpr DType kScales = kFloat32;
  static RESTRIDE_INLINE Scaling scaling(Extremes block) {
    const Floats multiplier = block.high > 0 ? 1 / block.high * 448 : splat(1);
    return {1 / multiplier, multiplier};
  }
  // Under about 1.3e-36 the multiplier is infinite and the scale 0. A zero then becomes NaN in the reference,
  // and 448 here.
  static RESTRIDE_INLINE Codes codes(const Run& values, Floats multiplier, Floats) {
    const Codes signs = bytes_of<true>(values, [](Floats x) RESTRIDE_LAMBDA { return SignedWords(x); });
    return (signs & 0x80) | bytes_of<true>(values, [&](Floats x) RESTRIDE_LAMBDA { return e4m3(x * multiplier); });
  }
};

template <DType kType>
struct Fp8Row : Plain<kType> {
  static constexpr bool kIsE4M3 = true;
  static RESTRIDE_INLINE Scaling scaling(Extremes row) { return symmetric_scaling<kType>(row.high, 448); }
  static RESTRIDE_INLINE Codes codes(const Run& values, Floats scale, Floats) {
    return bytes_of<false>(values, [&](Floats x) RESTRIDE_LAMBDA {
      return e4m3(shortened_to<kType>(x / scale)) | (stays_negative<kType>(x / scale) & 0x80);
    });
  }
};

// A quotient of two bfloat16 values is further from a tie than a reciprocal can be wrong. A subnormal scale may have
// none, so the values and the scale are then lifted.
template <DType kType>
struct Int4 : Plain<kType> {
  static constexpr Index kBits = 4;
  static RESTRIDE_INLINE Scaling scaling(Extremes block) {
    const Floats scale = symmetric_scaling<kType>(block.high, 7.5f).scale,
                 lift = scale < 0x1p-126f ? splat(0x1p64f) : 1;
    return {scale, kType == kBFloat16 ? 1 / (scale * lift) : scale, lift};
  }
  static RESTRIDE_INLINE Codes codes(const Run& values, Floats operand, Floats lift) {
    return bytes_of<false>(values, [&](Floats x) RESTRIDE_LAMBDA {
      if constexpr (kType != kBFloat16) return nearest(shortened_to<kType>(x / operand)) + 8;
      return nearest(Floats((Words(x * lift * operand) + 0x8000) & 0xffff0000)) + 8;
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
    return bytes_of<false>(values, [&](Floats x) RESTRIDE_LAMBDA { return nearest((x - bias) / scale); });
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
  // Setting the last bit moves a half away from zero, and moves nothing else across one.
  static RESTRIDE_INLINE Codes codes(const Run& values, Floats multiplier, Floats) {
    return bytes_of<true>(values, [&](Floats x) RESTRIDE_LAMBDA { return nearest(Floats(Words(x * multiplier) | 1)); });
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
      return __builtin_convertvector(x * multiplier + offset, SignedWords);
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

// Word i of the result is all the words of vector i, joined. Each round halves the number of vectors.
template <int kCount = kWordCount, class Join>
RESTRIDE_INLINE SignedWords each_joined(const SignedWords* vectors, Join join) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr auto kAll = std::make_integer_sequence<int, kWordCount>();
    const SignedWords a = each_joined<kCount / 2>(vectors, join),
                      b = each_joined<kCount / 2>(vectors + kCount / 2, join);
    return join(one_of_pairs<kCount / 2, false>(a, b, kAll), one_of_pairs<kCount / 2, true>(a, b, kAll));
  }
}

struct Tile {
  const Byte* values;
  Index step_bytes, rows, columns, block_columns;
};

// The bits of each block's largest or smallest value, if those under `kMask` are compared as a `Key`.
template <class Format, class Key, bool kIsLargest, std::uint32_t kMask = ~0u>
RESTRIDE_INLINE Floats extreme_of(const Tile& tile) {
  using Keys = typename Packed<Key>::Type;
  constexpr Index kBytes = sizeof(Key);
  const auto join = [](SignedWords a, SignedWords b) RESTRIDE_LAMBDA {
    return SignedWords(kIsLargest ? larger(Keys(a), Keys(b)) : smaller(Keys(a), Keys(b)));
  };
  SignedWords found[kWordCount];
  RESTRIDE_UNROLL
  for (Index block = 0; block < kWordCount; ++block) {
    found[block] = SignedWords{};
    const Index column = block * tile.block_columns;
    if (column >= tile.columns) continue;
    const Index columns = Format::kColumns ? Format::kColumns : smaller(tile.block_columns, tile.columns - column);
    bool is_first = true;
    const auto take = [&](Keys bits) RESTRIDE_LAMBDA {
      const auto keys = SignedWords(bits & Key(kMask >> (32 - 8 * kBytes)));
      found[block] = is_first ? keys : join(found[block], keys), is_first = false;
    };
    const Byte* from = tile.values + column * kBytes;
    for (Index row = 0; row < tile.rows; ++row)
      for_each_vector<Keys>(from + row * tile.step_bytes, columns * kBytes, take);
  }
  const SignedWords words = each_joined(found, join);
  if constexpr (kBytes == 4) return Floats(words);
  const auto bits = Words(join(words, SignedWords(Words(words) << 16))) >> 16;
  return Format::kValues == kBFloat16 ? Floats(bits << 16) : Narrow<kFloat16>::decode(bits);
}

template <class Format>
RESTRIDE_INLINE Extremes extremes_of(const Tile& tile) {
  using Signed = std::conditional_t<kWidth<Format::kValues> == 2, std::int16_t, std::int32_t>;
  if constexpr (!Format::kNeedsSigns) return {Floats{}, extreme_of<Format, Signed, true, kMagnitude>(tile)};
  // If a block has values of one sign only, its other extreme is the one nearest to zero. Q4_0 has no use for that.
  const Floats high = extreme_of<Format, Signed, true>(tile),
               low = extreme_of<Format, std::make_unsigned_t<Signed>, true>(tile);
  const SignedWords has_low = SignedWords(low) < 0, has_high = SignedWords(high) >= 0;
  const bool needs_inner = Format::kHasBiases && any_above(~(has_low & has_high) & 1, 0);
  const Floats inner = needs_inner ? extreme_of<Format, Signed, false>(tile) : Floats{};
  return {has_low ? low : inner, has_high ? high : inner};
}

// Where a block holds both x and -x as its extremes, Q4_0 takes the one that comes first.
template <DType kType>
RESTRIDE_INLINE void keep_first_extremes(const Tile& tile, Extremes& extremes) {
  const SignedWords is_tied = (extremes.high == -extremes.low) & (extremes.high > 0);
  if (!any_above(is_tied & 1, 0)) return;
  for (Index block = 0; block * kGgufColumns < tile.columns; ++block) {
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
RESTRIDE_INLINE void encode_run(const Byte* from, float operand, float offset, Byte* to) {
  Run values;
  RESTRIDE_UNROLL
  for (Index i = 0; i < kRunVectors; ++i) {
    values[i] = load_floats<Format::kValues>(from + i * kWordCount * kWidth<Format::kValues>);
  }
  const Codes codes = Format::codes(values, splat(operand), splat(offset));
  if constexpr (Format::kBits == 8) return store_as(to, codes);
  const auto half = [&](Index first) RESTRIDE_LAMBDA {
    return LaneHalves(smaller(Lane::load(reinterpret_cast<const Byte*>(&codes) + first), Lane::Type{} + 15));
  };
  const LaneHalves a = half(0), b = half(kLaneBytes);
  if constexpr (Format::kIsGguf) return store_as(to, a | b << 4);  // Code j shares its byte with code j + 16.
#if RESTRIDE_LANES >= 2
  const __m128i weights = _mm_set1_epi16(0x1001);
  store_as(to, _mm_packus_epi16(_mm_maddubs_epi16(__m128i(a), weights), _mm_maddubs_epi16(__m128i(b), weights)));
#else
  using Half = Packed<Byte, kLaneBytes / 2>::Type;
  store_as(to, __builtin_convertvector(a | a >> 4, Half)), store_as(to + 8, __builtin_convertvector(b | b >> 4, Half));
#endif
}

// Under one scale, doubling a bfloat16 adds 8 to its E4M3 code, and 8 mantissas in a row have at most two codes. So a
// normal code is (magnitude + base + offset) / 16, with an offset for each 8 mantissas.
struct Binade {
  Byte offsets[kLaneBytes];
  std::uint16_t base;
  bool is_known;
};

// Reads the offsets off the codes of one binade, near the block's largest value.
template <class Format>
Binade read_binade(std::int32_t largest_bits, float operand) {
  const int first = ((largest_bits >> 23) - 2) * 128;
  if (first < 32 * 128) return {};  // Subnormal values might count.
  std::uint16_t values[128];
  Byte codes[128];
  for (int i = 0; i < 128; ++i) values[i] = first + i;
  for (int i = 0; i < 128; i += kRunColumns)
    encode_run<Format>(reinterpret_cast<Byte*>(values + i), operand, 0, codes + i);
  Binade binade{{}, 0, true};
  for (int i = 0, start = 0; i < 128; i += 8) {
    constexpr std::uint64_t kOnes = 0x0101010101010101;
    const int raised = (load_as<std::uint64_t>(codes + i) - codes[i] * kOnes) * kOnes >> 56,
              offset = 16 * codes[i] + 8 + raised - first - i;
    if (i == 0) start = offset - 128, binade.base = start - 0x8000;  // Each half's high byte gets the first offset too.
    binade.offsets[i / 8] = offset - start;
  }
  return binade;
}

// Encodes a run in halves of words. Returns false unless each value is zero or has a normal code.
template <bool kKeepsNegativeZero>
RESTRIDE_INLINE bool encode_by(const Binade& binade, const Byte* from, Byte* to) {
#if RESTRIDE_LANES == 2
  const auto a = Halves(Widest::load(from)), b = Halves(Widest::load(from + kWidestBytes));
  const auto bytes = [&](auto of) RESTRIDE_LAMBDA {
    return Packed<std::int8_t>::Type(_mm256_packs_epi16(__m256i(of(a)), __m256i(of(b))));
  };
  const auto codes = bytes([&](Halves x) RESTRIDE_LAMBDA {
    const auto offset = Halves(Widest::shuffle(Widest::repeat(binade.offsets), __m256i(x >> 3 & 15)));
    return _mm256_srai_epi16(__m256i((x & 0x7fff) + binade.base + offset), 4);
  });
  const auto signs = bytes([](Halves x) { return x; }) & -128,
             is_zero = bytes([](Halves x) { return x & 0x7fff; }) == 0;
  const auto result = kKeepsNegativeZero ? (codes & ~is_zero) | signs : (codes | signs) & ~is_zero;
  store_as(to, _mm256_permute4x64_epi64(__m256i(result), 0xd8));
  return binade.is_known && _mm256_movemask_epi8(__m256i(is_zero | (codes > 7))) == -1;
#else
  return (void)binade, (void)from, (void)to, false;
#endif
}

// The last columns of a block, if they are fewer than a run.
template <class Format>
__attribute__((noinline)) void encode_short_run(const Byte* from, Index columns, float operand, float offset,
                                                Byte* to) {
  Byte values[kRunColumns * kWidth<Format::kValues>] = {}, codes[kRunColumns];
  __builtin_memcpy(values, from, columns * kWidth<Format::kValues>);
  encode_run<Format>(values, operand, offset, codes);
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
constexpr Index kStripTiles = Format::kIsTall || !Format::kColumns ? 1 : 4096 / (kWordCount * Format::kColumns);

// `ahead_bytes` leads from a value to the one that is prefetched beside it.
template <class Format>
RESTRIDE_INLINE Faults encode_strip(const Tile& strip, Index ahead_bytes, Rows codes, Byte* scales, Byte* biases) {
  constexpr Index kBytes = kWidth<Format::kValues>, kRunBytes = kRunColumns * Format::kBits / 8;
  constexpr Index kBlocks = kStripTiles<Format> * kWordCount, kScaleBytes = kWidth<Format::kScales>;
  constexpr bool kHasBinades = RESTRIDE_LANES == 2 && Format::kIsE4M3 && Format::kValues == kBFloat16;
  const Index width = strip.block_columns, blocks = (strip.columns - 1) / width + 1;
  const auto tile_at = [&](Index block) RESTRIDE_LAMBDA {
    return Tile{strip.values + block * width * kBytes, strip.step_bytes, strip.rows,
                smaller(kWordCount * width, strip.columns - block * width), width};
  };
  Extremes all[kStripTiles<Format>];
  for (Index i = 0; i * kWordCount < blocks; ++i) all[i] = extremes_of<Format>(tile_at(i * kWordCount));

  float operands[kBlocks], offsets[kBlocks];
  Byte inner_scales[kBlocks * kScaleBytes];
  Binade binades[kHasBinades ? kBlocks : 1] = {};
  for (Index block = 0; block < blocks; block += kWordCount) {
    Extremes& extremes = all[block / kWordCount];
    if (any_beyond(extremes.high) || any_beyond(extremes.low)) return kNotFinite;
    if constexpr (Format::kIsGguf && Format::kNeedsSigns)
      keep_first_extremes<Format::kValues>(tile_at(block), extremes);
    const Scaling scaling = Format::scaling(extremes);
    if constexpr (Format::kScales != kUint8) {
      if (any_beyond<Format::kScales>(scaling.scale)) return kOverflow;
    }
    const Index count = smaller(kWordCount, blocks - block), at = block * kScaleBytes;
    store_scales<Format::kScales>(scaling.scale, count, (Format::kIsGguf ? inner_scales : scales) + at);
    if constexpr (Format::kHasBiases) store_scales<Format::kScales>(scaling.offset, count, biases + at);
    store_as(operands + block, scaling.operand), store_as(offsets + block, scaling.offset);
  }
  for (Index i = 0; kHasBinades && strip.rows * width >= 512 && i < blocks; ++i)
    binades[i] = read_binade<Format>(SignedWords(all[0].high)[i], operands[i]);

  for (Index row = 0; row < strip.rows; ++row) {
    const Byte* from = strip.values + row * strip.step_bytes;
    Byte* to = codes.data + row * codes.step_bytes;
    for (Index block = 0; block < blocks; ++block) {
      if constexpr (Format::kIsGguf) __builtin_memcpy(to, inner_scales + 2 * block, 2), to += 2;
      const float operand = operands[block], offset = offsets[block];
      Index left = Format::kColumns ? Format::kColumns : smaller(width, strip.columns - block * width);
      _Pragma("GCC unroll 4")
      for (; left >= kRunColumns; left -= kRunColumns, from += kRunColumns * kBytes, to += kRunBytes) {
        for (Index i = 0; i < kRunColumns * kBytes; i += kLineBytes) prefetch(from, ahead_bytes + i);
        if (kHasBinades && __builtin_expect(encode_by<Format::kIsTall>(binades[block], from, to), true)) continue;
        encode_run<Format>(from, operand, offset, to);
      }
      if (left) {
        // A whole run may reach into the next block, which then writes its own codes over these.
        prefetch(from, ahead_bytes);
        (block + 2) * width <= strip.columns ? encode_run<Format>(from, operand, offset, to)
                                             : encode_short_run<Format>(from, left, operand, offset, to);
        from += left * kBytes, to += left * Format::kBits / 8;
      }
    }
  }
  return 0;
}

template <class Format>
Faults encode_as(const Encoding& call, Index begin, Index end) {
  constexpr Index kBytes = kWidth<Format::kValues>, kScaleBytes = kWidth<Format::kScales>, kLeastAheadBytes = 4096;
  constexpr Index kBlocks = kStripTiles<Format> * kWordCount;
  const Index block_columns = Format::kColumns ? Format::kColumns : call.block_columns;
  const Index strip_columns = kBlocks * block_columns, step_bytes = call.values.step_bytes;
  const Index block_bytes = block_columns * Format::kBits / 8 + (Format::kIsGguf ? 2 : 0);
  // Rows without gaps are one long row, so that only the last strip is short.
  const bool is_one_row = call.block_rows == 1 && step_bytes == call.columns * kBytes && call.encoder != kFp8Row;
  const Index columns = is_one_row ? call.columns * (end - begin) : call.columns;
  Faults faults = 0;
  for (Index row = begin; row < (is_one_row ? begin + 1 : end); row += call.block_rows) {
    const Index rows = Format::kIsTall ? smaller(call.block_rows, end - row) : 1, scales_row = row / call.block_rows;
    for (Index column = 0, block = 0; column < columns; column += strip_columns, block += kBlocks) {
      const Index left = columns - column;
      const Tile strip{call.values.data + row * step_bytes + column * kBytes, step_bytes, rows,
                       smaller(strip_columns, left), block_columns};
      const Index ahead_bytes = is_one_row             ? larger(strip_columns * kBytes, kLeastAheadBytes)
                                : left > strip_columns ? strip_columns * kBytes
                                                       : rows * step_bytes - column * kBytes;
      const auto at = [&](Rows matrix) RESTRIDE_LAMBDA {
        return matrix.data ? matrix.data + scales_row * matrix.step_bytes + block * kScaleBytes : nullptr;
      };
      const Rows codes{call.codes.data + row * call.codes.step_bytes + block * block_bytes, call.codes.step_bytes};
      faults |= encode_strip<Format>(strip, ahead_bytes, codes, at(call.scales), at(call.biases));
    }
  }
  return faults;
}

template <class Format, Index kBlockColumns>
struct Fixed : Format {
  static constexpr Index kColumns = kBlockColumns;
};

// For bfloat16, each of these widths of a block gets code of its own, whose short loops are unrolled.
template <class Format, Index... kWidths>
Faults encode_fixed(const Encoding& call, Index begin, Index end) {
  auto* encode = encode_as<Format>;
  [[maybe_unused]] const Index width = call.columns % call.block_columns ? 0 : call.block_columns;
  if constexpr (Format::kValues == kBFloat16)
    ((encode = width == kWidths ? encode_as<Fixed<Format, kWidths>> : encode), ...);
  return encode(call, begin, end);
}

Faults encode_rows(const Encoding& call, Index begin, Index end) {
  return with_dtype(call.dtype, [&](auto dtype) {
    constexpr DType kType = decltype(dtype)::value;
    constexpr Faults (*kEncoders[kEncoderCount])(const Encoding&, Index, Index) = {
        encode_fixed<Fp8Block<kType>, 128>,
        encode_as<Fp8Row<kType>>,
        encode_fixed<Int4<kType>, 16, 32, 128>,
        encode_as<Mxfp4<kType>>,
        encode_fixed<Mlx<kType, 4>, 64>,
        encode_fixed<Mlx<kType, 8>, 64>,
        encode_as<Q8<kType>>,
        encode_as<Q4<kType>>};
    return kEncoders[call.encoder](call, begin, end);
  });
}

}  // namespace
}  // namespace restride
