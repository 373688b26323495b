// The decoder: value = (code - zero) * (scale * factor) + bias, in float32, and then one rounding.
//
// A chunk of a row takes three steps, so that few loops serve every format:
//   1. Its scales, zeros and biases become float32, one of each for a span of columns. They bound the values, so that
//      the values themselves are checked only where they might overflow.
//   2. Its codes become one byte each: a signed or an unsigned integer, or E4M3, which holds every E2M1.
//   3. The bytes are scaled, rounded and stored.
// Codes of 4 bits have only 16 values under one scale, so results of 16 bits are looked up in place of 2 and 3.
// Integers get a table for each span. E2M1 has short spans but scales of one byte, and gets all 256 tables once for the
// call.
#pragma once

#include "codes.h"

namespace restride {
namespace {

constexpr Lane::Type kE2M1AsE4M3 = {0,    0x30, 0x38, 0x3c, 0x40, 0x44, 0x48, 0x4c,
                                    0x80, 0xb0, 0xb8, 0xbc, 0xc0, 0xc4, 0xc8, 0xcc};
constexpr Index kCodesAheadBytes = 2048;
constexpr int kLeastTabledShift = 5;  // A shorter span is computed sooner than its table is, and is less than a run.

struct Chunk {
  alignas(kLineBytes) float scales[kChunkColumns], zeros[kChunkColumns], biases[kChunkColumns];
  alignas(kLineBytes) Byte bytes[kChunkColumns * sizeof(float)];  // What step 1 gathers, and then the codes.
};

// What a loaded 1 is worth. Shifted into a float16, an E4M3 code is its value over 256, subnormals included.
template <DType kCode>
constexpr float kCodeUnit = kCode == kFloat8E4M3 ? 256 : 1;

template <DType kCode>
RESTRIDE_INLINE void load_codes(const Byte* from, Floats (&codes)[kStepVectors]) {
  if constexpr (kCode == kFloat8E4M3) {
    using Step = Packed<std::uint16_t, 2 * kStepColumns>::Type;
#if RESTRIDE_LANES >= 2
    const auto widened = Step(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
#else
    const auto widened = __builtin_convertvector(load_as<Packed<std::int8_t, kStepColumns>::Type>(from), Step);
#endif
    const Step halves = (widened << 7) & 0xbfff;
    RESTRIDE_UNROLL
    for (Index i = 0; i < kStepVectors; ++i) {
      codes[i] = decode<kFloat16>(reinterpret_cast<const Byte*>(&halves) + 2 * i * kWordCount);
    }
  } else {
    RESTRIDE_UNROLL
    for (Index i = 0; i < kStepVectors; ++i) codes[i] = decode<kCode>(from + i * kWordCount);
  }
}

RESTRIDE_INLINE Floats load_e8m0(const Byte* from) {
  return Floats(larger(load_widened<std::uint8_t>(from) << 23, SignedWords{} + (1 << 22)));
}

// Converts `count` items, and zeros up to the end of a vector. `places` picks them, or else they lie `step_bytes`
// apart.
template <Index kBytes, Floats (*kLoad)(const Byte*)>
void widen(const Byte* from, Index step_bytes, const std::int32_t* places, Index count, Byte* buffer, float* to) {
  const auto gather = [&](auto offset_of) RESTRIDE_LAMBDA {
    _Pragma("GCC unroll 8")
    for (Index i = 0; i < count; ++i) __builtin_memcpy(buffer + i * kBytes, from + offset_of(i), kBytes);
    from = buffer;
  };
  if (places) gather([&](Index i) RESTRIDE_LAMBDA { return places[i] * kBytes; });
  if (step_bytes != kBytes) gather([&](Index i) RESTRIDE_LAMBDA { return i * step_bytes; });
  Index i = 0;
  for (; i + kWordCount <= count; i += kWordCount) store_as(to + i, kLoad(from + i * kBytes));
  if (i == count) return;
  Byte last[kWordCount * kBytes] = {};
  __builtin_memcpy(last, from + i * kBytes, (count - i) * kBytes);
  store_as(to + i, kLoad(last));
}

struct Widener {
  Index width_bytes;
  void (*convert)(const Byte*, Index, const std::int32_t*, Index, Byte*, float*);
};

template <DType kType>
constexpr Widener kWidener = {kWidth<kType>, widen<kWidth<kType>, decode<kType>>};
constexpr Widener kScaleWideners[] = {
    kWidener<kFloat32>, kWidener<kBFloat16>, kWidener<kFloat16>, kWidener<kFloat8E4M3>, {1, widen<1, load_e8m0>}};

RESTRIDE_INLINE Index gguf_block_bytes(Element element) {
  return element == Element::kQ8 ? kQ8BlockBytes : element == Element::kQ4 ? kQ4BlockBytes : 0;
}

// Step 1. kOverflow means only that a value might overflow.
template <DType kType>
RESTRIDE_INLINE Faults load_scaling(const Decoding& call, Index row, Index scales_row, Index first, Index count,
                                    Chunk& chunk) {
  const auto load = [&](Rows matrix, Widener widener, float* to) RESTRIDE_LAMBDA {
    if (!matrix.data) return;
    const Byte* from = matrix.data + scales_row * matrix.step_bytes + (call.places ? 0 : first * widener.width_bytes);
    widener.convert(from, widener.width_bytes, call.places ? call.places + first : nullptr, count, chunk.bytes, to);
  };
  const Index block_bytes = gguf_block_bytes(call.element);
  if (block_bytes) {
    const Byte* from = call.codes.data + row * call.codes.step_bytes + first * block_bytes;
    kWidener<kFloat16>.convert(from, block_bytes, nullptr, count, chunk.bytes, chunk.scales);
  }
  load(call.scales, kScaleWideners[int(call.scale_type)], chunk.scales);
  load(call.biases, kScaleWideners[int(call.scale_type)], chunk.biases);
  load(call.zeros, kWidener<kInt16>, chunk.zeros);

  const float largest_code = call.element == Element::kE4M3 ? 448 : 1 << call.bits;
  const bool has_scales = block_bytes || call.scales.data, has_zeros = call.zeros.data, has_biases = call.biases.data;
  const Floats factor = splat(call.factor), same_zero = splat(call.zero);
  SignedWords largest_given{}, bound{};
  for (Index i = 0; i < count; i += kWordCount) {
    const Floats scale = has_scales ? load_as<Floats>(chunk.scales + i) : splat(1);
    const Floats zero = has_zeros ? load_as<Floats>(chunk.zeros + i) : same_zero;
    const Floats bias = has_biases ? load_as<Floats>(chunk.biases + i) : splat(-0.0f);  // Adding -0 changes nothing.
    store_as(chunk.scales + i, scale * factor), store_as(chunk.zeros + i, zero), store_as(chunk.biases + i, bias);
    largest_given = larger(largest_given, larger(SignedWords(magnitude(scale)), SignedWords(magnitude(bias))));
    bound = larger(bound, SignedWords((largest_code + magnitude(zero)) * magnitude(scale * factor) + magnitude(bias)));
  }
  return any_beyond(Floats(largest_given)) ? kNotFinite : any_beyond<kType>(Floats(bound)) ? kOverflow : 0;
}

struct Nibbles {
  Lane::Type low, high;
};

RESTRIDE_INLINE Nibbles load_nibbles(const Byte* from) {
  const Lane::Type bytes = Lane::load(from);
  return {bytes & 15, Lane::Type(LaneHalves(bytes) >> 4) & 15};
}

// Step 2. Returns the bytes, which may be read up to the end of a step.
RESTRIDE_INLINE const Byte* unpack(const Decoding& call, const Byte* from, Index count, Byte* to) {
  const Index bits = call.bits;
  if (call.element == Element::kQ8) {
    for (Index i = 0; i < count; i += kGgufColumns, from += kQ8BlockBytes) copy_exactly<kGgufColumns>(from + 2, to + i);
  } else if (call.element == Element::kQ4) {
    for (Index i = 0; i < count; i += kGgufColumns, from += kQ4BlockBytes) {
      const Nibbles codes = load_nibbles(from + 2);
      Lane::store(to + i, codes.low), Lane::store(to + i + kLaneBytes, codes.high);
    }
  } else if (bits == 8) {
    if (count % kStepColumns == 0) return from;
    __builtin_memcpy(to, from, count);
  } else {
    Index i = 0;
    for (; bits == 4 && i + 2 * kLaneBytes <= count; i += 2 * kLaneBytes) {
      const Nibbles codes = load_nibbles(from + i / 2);
      Lane::store(to + i, Lane::zip_low<1>(codes.low, codes.high));
      Lane::store(to + i + kLaneBytes, Lane::zip_high<1>(codes.low, codes.high));
    }
    // Eight codes take `bits` bytes. They are moved apart as halves, then as quarters, and then one by one.
    const std::uint64_t four = (std::uint64_t{1} << 4 * bits) - 1, two = ((1 << 2 * bits) - 1) * 0x100000001;
    const std::uint64_t one = ((1 << bits) - 1) * 0x1000100010001;
    for (Index at = i / 8 * bits, end = (count * bits + 7) / 8; i < count; i += 8, at += bits) {
      std::uint64_t word = 0;
      if (at + 8 <= end) word = load_as<std::uint64_t>(from + at);
      for (Index byte = at; at + 8 > end && byte < end; ++byte) word |= std::uint64_t{from[byte]} << 8 * (byte - at);
      word = (word & four) | (word >> 4 * bits & four) << 32;
      word = (word & two) | (word >> 2 * bits & two) << 16;
      store_as(to + i, (word & one) | (word >> bits & one) << 8);
    }
  }
  if (count % kStepColumns) __builtin_memset(to + count, 0, kStepColumns - count % kStepColumns);
  for (Index i = 0; call.element == Element::kE2M1 && i < count; i += kLaneBytes) {
    Lane::store(to + i, Lane::shuffle(kE2M1AsE4M3, Lane::load(to + i)));
  }
  return to;
}

RESTRIDE_INLINE bool has_nan(const Byte* e4m3_codes, Index count) {
  using Bytes = Packed<Byte>::Type;
  Bytes largest{};
  for_each_vector<Bytes>(e4m3_codes, count,
                         [&](Bytes codes) RESTRIDE_LAMBDA { largest = larger(largest, codes | 0x80); });
  return any_above(SignedWords(largest == 0xff) & 0x01010101, 0);
}

// kScaled has no zeros or biases, and no value that might overflow. kByColumn has spans of one column.
enum Arithmetic { kScaled, kAffine, kByColumn };

// Step 3, for one span, or with kByColumn for many. Gives `take` each step's first column and its values.
template <DType kCode, Arithmetic kArithmetic, class Take>
RESTRIDE_INLINE void scale_span(const Chunk& chunk, const Byte* codes, Index span, Index begin, Index end, Take take) {
  const Floats scale = splat(chunk.scales[span]), zero = splat(chunk.zeros[span]), bias = splat(chunk.biases[span]);
  _Pragma("GCC unroll 2")
  for (Index column = begin; column < end; column += kStepColumns) {
    Floats values[kStepVectors];
    load_codes<kCode>(codes + column, values);
    RESTRIDE_UNROLL
    for (Index i = 0; i < kStepVectors; ++i) {
      const auto of = [&](const float* spans, Floats same) RESTRIDE_LAMBDA {
        return kArithmetic == kByColumn ? load_as<Floats>(spans + column + i * kWordCount) : same;
      };
      const Floats code = values[i] * kCodeUnit<kCode>;
      values[i] = kArithmetic == kScaled
                      ? values[i] * (scale * kCodeUnit<kCode>)
                      : (code - of(chunk.zeros, zero)) * of(chunk.scales, scale) + of(chunk.biases, bias);
    }
    take(column, values);
  }
}

// Returns whether a value overflows, which it looks for only if `may_overflow`. The codes of a later chunk are
// prefetched from `stored`, where these came from.
template <DType kCode, Arithmetic kArithmetic, DType kType>
bool scale_codes(const Decoding& call, const Chunk& chunk, const Byte* codes, Index count, bool may_overflow,
                 const Byte* stored, Byte* to) {
  const Index span_columns = kArithmetic == kByColumn ? kChunkColumns : Index{1} << call.span_shift;
  const Index step_bytes = 2 * call.bits + (gguf_block_bytes(call.element) ? 1 : 0);
  const Index unchecked = may_overflow ? 0 : count / kStepColumns * kStepColumns;
  const auto store_all = [&](bool is_nontemporal) RESTRIDE_LAMBDA {
    for (Index span = 0, begin = 0, ahead_bytes = kCodesAheadBytes; begin < unchecked; ++span, begin += span_columns) {
      const Index end = smaller(begin + span_columns, unchecked);
      scale_span<kCode, kArithmetic>(chunk, codes, span, begin, end, [&](Index column, auto& values) RESTRIDE_LAMBDA {
        prefetch(stored, ahead_bytes += step_bytes);
        store_floats<kType>(to + column * kWidth<kType>, values, is_nontemporal);
      });
    }
  };
  call.is_nontemporal ? store_all(true) : store_all(false);

  bool overflows = false;
  for (Index begin = unchecked; begin < count; begin += kStepColumns) {
    const Index span = begin >> call.span_shift, columns = smaller(kStepColumns, count - begin);
    scale_span<kCode, kArithmetic>(chunk, codes, span, begin, begin + 1, [&](Index, auto& values) RESTRIDE_LAMBDA {
      for (Index i = 0; i < columns; ++i) {
        overflows |= SignedWords(magnitude(values[i / kWordCount]))[i % kWordCount] > finite_limit<kType>();
      }
      Byte rounded[kStepColumns * kWidth<kType>];
      store_floats<kType>(rounded, values, false);
      __builtin_memcpy(to + begin * kWidth<kType>, rounded, columns * kWidth<kType>);
    });
  }
  return overflows;
}

template <DType kType>
RESTRIDE_INLINE void store_table(const Floats (&values)[kStepVectors], CodeTable& table) {
  constexpr Lane::Type kLowFirst = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
  Byte rounded[kStepColumns * kWidth<kType>];
  store_floats<kType>(rounded, values, false);
  const Lane::Type first = Lane::shuffle(Lane::load(rounded), kLowFirst);
  const Lane::Type second = Lane::shuffle(Lane::load(rounded + kLaneBytes), kLowFirst);
  Lane::store(table.low, Lane::zip_low<8>(first, second)), Lane::store(table.high, Lane::zip_high<8>(first, second));
}

void fill_tables(const Decoding& call, CodeTable* tables) {
  Byte bytes[kTableCount];
  float scales[kTableCount];
  for (Index i = 0; i < kTableCount; ++i) bytes[i] = i;
  kScaleWideners[int(call.scale_type)].convert(bytes, 1, nullptr, kTableCount, nullptr, scales);
  Floats codes[kStepVectors], values[kStepVectors];
  load_codes<kFloat8E4M3>(reinterpret_cast<const Byte*>(&kE2M1AsE4M3), codes);
  for (Index scale = 0; scale < kTableCount; ++scale) {
    for (Index i = 0; i < kStepVectors; ++i)
      values[i] = codes[i] * kCodeUnit<kFloat8E4M3> * (scales[scale] * call.factor);
    call.dtype == kBFloat16 ? store_table<kBFloat16>(values, tables[scale])
                            : store_table<kFloat16>(values, tables[scale]);
  }
}

// The stores are the limit for 4 bits, so one lane is enough. `count` is a multiple of two lanes.
template <bool kIsQ4, class TableOf>
RESTRIDE_INLINE void look_up(const Decoding& call, const Byte* from, Index count, Byte* to, TableOf table_of) {
  const int span_shift = call.span_shift;
  const bool is_nontemporal = call.is_nontemporal;
  const auto step = [&](Lane::Type codes, Index column) RESTRIDE_LAMBDA {
    const CodeTable& table = *table_of(column >> span_shift);
    const Lane::Type low = Lane::shuffle(Lane::load(table.low), codes),
                     high = Lane::shuffle(Lane::load(table.high), codes);
    store_vector(to + 2 * column, Lane::zip_low<1>(low, high), is_nontemporal);
    store_vector(to + 2 * column + kLaneBytes, Lane::zip_high<1>(low, high), is_nontemporal);
  };
  for (Index column = 0; column < count; column += 2 * kLaneBytes, from += kIsQ4 ? kQ4BlockBytes : kLaneBytes) {
    prefetch(from, kCodesAheadBytes);
    const Nibbles codes = load_nibbles(from + 2 * kIsQ4);
    step(kIsQ4 ? codes.low : Lane::zip_low<1>(codes.low, codes.high), column);
    step(kIsQ4 ? codes.high : Lane::zip_high<1>(codes.low, codes.high), column + kLaneBytes);
  }
}

// Gives each span a table of 16 codes, from -8 if they are signed and else from 0.
template <DType kCode, Arithmetic kArithmetic, DType kType>
RESTRIDE_INLINE void fill_span_tables(const Chunk& chunk, Index spans, CodeTable* tables) {
  const auto codes = Lane::Type{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} - Byte{kCode == kInt8 ? 8 : 0};
  for (Index span = 0; span < spans; ++span) {
    const auto store = [&](Index, auto& values) RESTRIDE_LAMBDA { store_table<kType>(values, tables[span]); };
    scale_span<kCode, kArithmetic>(chunk, reinterpret_cast<const Byte*>(&codes), span, 0, kStepColumns, store);
  }
}

#if RESTRIDE_LANES == 2
// Steps 2 and 3 at once, from E4M3 to bfloat16. The other codes differ from the first 16 only in the exponent and the
// sign. Returns false if a code is NaN, or if the code 8 would be subnormal.
bool look_up_e4m3(const Decoding& call, const Chunk& chunk, Index spans, const Byte* from, Index count, Byte* to) {
  CodeTable tables[kChunkColumns >> kLeastTabledShift];
  for (Index span = 0; span < spans; ++span)
    if (__builtin_fabsf(chunk.scales[span]) < 0x1p-120f) return false;
  fill_span_tables<kFloat8E4M3, kScaled, kBFloat16>(chunk, spans, tables);
  Codes largest{};
  for (Index column = 0, shift = call.span_shift, bypass = call.is_nontemporal; column < count; column += kRunColumns) {
    prefetch(from, column + kCodesAheadBytes);
    const auto codes = Codes(_mm256_permute4x64_epi64(Widest::load(from + column), 0xd8));
    const auto places = __m256i(smaller(codes & 127, (codes & 7) | 8)), rest = __m256i(codes - Codes(places));
    const __m256i low = Widest::shuffle(Widest::repeat(tables[column >> shift].low), places);
    const __m256i high = Widest::shuffle(Widest::repeat(tables[column >> shift].high), places);
    const auto store = [&](Index at, __m256i found, __m256i rests) RESTRIDE_LAMBDA {
      store_vector(to + 2 * at, Halves(found) + (Halves(_mm256_srai_epi16(rests, 4)) & 0x8780), bypass);
    };
    store(column, Widest::zip_low<1>(low, high), Widest::zip_low<1>(rest, rest));
    store(column + kStepColumns, Widest::zip_high<1>(low, high), Widest::zip_high<1>(rest, rest));
    largest = larger(largest, codes & 127);
  }
  return !_mm256_movemask_epi8(__m256i(largest == 127));
}

// The same from Q8_0, or from unsigned bytes with biases. Even and odd columns go apart, so no shuffle follows.
template <bool kIsQ8>
void scale_bytes(const Decoding& call, const Chunk& chunk, const Byte* from, Index count, Byte* to) {
  // A signed code goes to the top of its word. Its scale, a float16, has room to make up for that.
  constexpr Words kEven = {0, 2, 4, 6, 8, 10, 12, 14};
  for (Index column = 0, shift = call.span_shift, bypass = call.is_nontemporal; column < count; column += kRunColumns) {
    prefetch(from += 2 * kIsQ8, kCodesAheadBytes);
    const float scale = chunk.scales[column >> shift] * (kIsQ8 ? 0x1p-24f : 1), bias = chunk.biases[column >> shift];
    RESTRIDE_UNROLL
    for (Index step = 0; step < kRunColumns; step += kStepColumns, from += kStepColumns) {
      const auto values = [&](Words places) RESTRIDE_LAMBDA {
        const auto order = __m256i(kIsQ8 ? places << 24 | 0x808080 : places | 0x80808000);
        const Floats scaled = _mm256_cvtepi32_ps(Widest::shuffle(Widest::repeat(from), order)) * scale;
        return __m256i(kIsQ8 ? scaled : scaled + bias);
      };
      const __m256i even = values(kEven), odd = values(kEven + 1);
      const auto high = Halves(_mm256_blend_epi16(_mm256_srli_epi32(even, 16), odd, 0xaa));
      const __m256i low = _mm256_blend_epi16(even, _mm256_slli_epi32(odd, 16), 0xaa);
      store_vector(to + 2 * (column + step), high + (Halves(_mm256_subs_epu16(low, __m256i(~high & 1))) >> 15), bypass);
    }
  }
}
#endif

// Decodes a chunk of whole runs and no faults to 16 bits, if it is of a common kind. Returns whether it did.
template <DType kType>
bool decode_runs(const Decoding& call, const Chunk& chunk, Index spans, const Byte* from, Index count, Byte* to) {
  if (call.span_shift < kLeastTabledShift || call.element == Element::kE2M1) return false;
  if (call.bits == 4) {
    CodeTable tables[kChunkColumns >> kLeastTabledShift];
    call.zero == 8 && !call.zeros.data && !call.biases.data
        ? fill_span_tables<kInt8, kScaled, kType>(chunk, spans, tables)
        : fill_span_tables<kUint8, kAffine, kType>(chunk, spans, tables);
    const auto table_of = [&](Index span) RESTRIDE_LAMBDA { return tables + span; };
    call.element == Element::kQ4 ? look_up<true>(call, from, count, to, table_of)
                                 : look_up<false>(call, from, count, to, table_of);
    return true;
  }
#if RESTRIDE_LANES == 2
  if (kType != kBFloat16 || call.bits != 8 || call.zero != 0 || call.zeros.data) return false;
  if (call.element == Element::kE4M3) return !call.biases.data && look_up_e4m3(call, chunk, spans, from, count, to);
  if (call.element == Element::kQ8 && call.factor == 1) return scale_bytes<true>(call, chunk, from, count, to), true;
  if (call.element == Element::kUint) return scale_bytes<false>(call, chunk, from, count, to), true;
#endif
  return false;
}

template <DType kCode, DType kType>
constexpr decltype(&scale_codes<kCode, kScaled, kType>) kScalers[] = {
    scale_codes<kCode, kScaled, kType>, scale_codes<kCode, kAffine, kType>, scale_codes<kCode, kByColumn, kType>};

template <DType kType>
Faults decode_to(const Decoding& call, Index begin, Index end) {
  const bool is_float = call.element == Element::kE4M3 || call.element == Element::kE2M1;
  const bool is_signed = call.element == Element::kInt8 || call.element == Element::kQ8;
  // kScaled would multiply E2M1's scales by 256, which is more than they are bounded for.
  const bool is_affine = call.zero != 0 || call.zeros.data || call.biases.data || call.element == Element::kE2M1;
  const auto* scalers = is_float    ? kScalers<kFloat8E4M3, kType>
                        : is_signed ? kScalers<kInt8, kType>
                                    : kScalers<kUint8, kType>;
  const Index block_bytes = gguf_block_bytes(call.element);
  Chunk chunk;
  Faults faults = 0;
  for (Index row = begin; row < end; ++row) {
    const Index scales_row = row / call.block_rows;
    for (Index column = 0; column < call.columns; column += kChunkColumns) {
      const Index count = smaller(kChunkColumns, call.columns - column), first = column >> call.span_shift;
      const Index spans = ((count - 1) >> call.span_shift) + 1;
      const Faults found = load_scaling<kType>(call, row, scales_row, first, spans, chunk);
      const Byte* stored =
          call.codes.data + row * call.codes.step_bytes + (block_bytes ? first * block_bytes : column / 8 * call.bits);
      Byte* to = call.result.data + row * call.result.step_bytes + column * kWidth<kType>;
      const bool may_look_up = kHasFastShuffle && kWidth<kType> == 2 && !found && count % (2 * kLaneBytes) == 0;
      if (may_look_up && call.tables) {
        const Byte* scales = call.scales.data + scales_row * call.scales.step_bytes + first;
        look_up<false>(call, stored, count, to,
                       [tables = call.tables, scales](Index span) RESTRIDE_LAMBDA { return tables + scales[span]; });
        continue;
      }
      if (may_look_up && decode_runs<kType>(call, chunk, spans, stored, count, to)) continue;
      const auto scale = scalers[call.span_shift == 0 ? kByColumn : is_affine || found ? kAffine : kScaled];
      if (scale(call, chunk, unpack(call, stored, count, chunk.bytes), count, found, stored, to)) faults |= kOverflow;
      if (found == kNotFinite || (call.element == Element::kE4M3 && has_nan(stored, count))) faults |= kNotFinite;
    }
  }
  if (call.is_nontemporal) fence_nontemporal_stores();
  return faults;
}

Faults decode_rows(const Decoding& call, Index begin, Index end) {
  return with_dtype(call.dtype, [&](auto dtype) { return decode_to<decltype(dtype)::value>(call, begin, end); });
}

}  // namespace
}  // namespace restride
