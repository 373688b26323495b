// The kernels of a walked schedule (see walked.h).
#pragma once

#include "readers.h"

namespace restride {
namespace {

constexpr Index kWindowBytes = RESTRIDE_LANES == 4 ? kLineBytes : kLaneBytes;

// Spreads a walk's prefetches over its lines.
class LinePrefetcher {
 public:
  explicit LinePrefetcher(const Walk& walk)
      : source_(walk.prefetch_source), next_(walk.prefetch), end_(walk.prefetch_end) {}
  ~LinePrefetcher() {
    while (next_ != end_) advance();
  }

  RESTRIDE_INLINE void advance() {
    if (next_ != end_) __builtin_prefetch(source_ + *next_++);
  }

 private:
  const Byte* const source_;
  const Index *next_, *const end_;
};

template <class Reader>
RESTRIDE_KERNEL walk_run(const Walk& walk, const Byte* source, Byte* destination, CastState& state) {
  const bool is_nontemporal = walk.is_nontemporal;
  LinePrefetcher prefetcher(walk);
  for (Index at = 0, end = walk.line_count * kLineBytes; at < end; at += kLineBytes) {
    read_line<Reader>(source + source_bytes_for<Reader>(at), state).store(destination + at, is_nontemporal);
    prefetcher.advance();
    if (Reader::kSourceBytes > Reader::kTargetBytes) prefetcher.advance();
  }
}

// A pattern, held in registers. If `kShares`, one load serves both lanes of a register.
template <int kWindows, bool kShares>
class Picker {
 public:
  Picker(const LinePattern& pattern, const Index* window_offsets) {
    RESTRIDE_UNROLL
    for (int i = 0; i < kWindows; ++i) {
      indices_[i] = Line::load(pattern.indices[i]);
      window_offsets_[i] = window_offsets[i];
    }
    RESTRIDE_UNROLL
    for (int i = 0; i < kLineLanes; ++i) part_offsets_[i] = pattern.part_offsets[i];
  }

  RESTRIDE_INLINE Widest::Type pick(const Byte* from, int part) const {
    Widest::Type result{};
    RESTRIDE_UNROLL
    for (int i = 0; i < kWindows; ++i) {
      const Byte* const window = from + window_offsets_[i];
      const Widest::Type indices = indices_[i].parts[part];
#if RESTRIDE_LANES == 4
      result = _mm512_mask_permutexvar_epi8(result, ~_mm512_movepi8_mask(indices), indices, Widest::load(window));
#else
      const auto lane_at = [&](int lane) { return window + part_offsets_[part * RESTRIDE_LANES + lane]; };
      result |= Widest::shuffle(kShares ? Widest::repeat(lane_at(0)) : Widest::load_lanes(lane_at), indices);
#endif
    }
    return result;
  }

 private:
  Line indices_[kWindows];
  Index window_offsets_[kWindows], part_offsets_[kLineLanes];
};

// Takes the lines of one pattern together, so that it stays in registers. `finisher_for(pattern)` gives what turns the
// picked bytes into the destination's.
template <int kWindows, bool kShares, class FinisherFor>
RESTRIDE_INLINE void for_each_pattern(const Walk& given, const Byte* source, Byte* destination,
                                      FinisherFor finisher_for) {
  const Walk walk = given;
  LinePrefetcher prefetcher(walk);
  const LinePattern* pattern = walk.pattern;
  for (Index first = 0; first < walk.period && first < walk.line_count; ++first) {
    const Picker<kWindows, kShares> picker(*pattern, walk.window_offsets);
    const auto finish = finisher_for(*pattern);
    const Byte* from = source;
    for (Index line = first; line < walk.line_count; line += walk.period, from += walk.period_offset) {
      Line::of([&](int part) {
        return finish(picker.pick(from, part), part);
      }).store(destination + line * kLineBytes, walk.is_nontemporal);
      prefetcher.advance();
    }
    source += pattern->next_offset;
    pattern = pattern->next;
  }
}

template <int kWindows, bool kShares>
RESTRIDE_KERNEL permute(const Walk& walk, const Byte* source, Byte* destination, CastState&) {
  for_each_pattern<kWindows, kShares>(
      walk, source, destination, [](const LinePattern&) { return [](Widest::Type picked, int) { return picked; }; });
}

// The patterns put each uint8 into the first byte of an element of the target, and leave the others zero.
template <DType kTarget, int kWindows>
RESTRIDE_KERNEL permute_and_cast(const Walk& walk, const Byte* source, Byte* destination, CastState& state) {
  constexpr int kParts = Values<kTarget>::kParts;
  for_each_pattern<kWindows, false>(walk, source, destination, [&](const LinePattern& pattern) {
    Values<kTarget> scale[kLineParts], shift[kLineParts];
    RESTRIDE_UNROLL
    for (int i = 0; i < kLineParts * kParts; ++i) {
      const auto load = [&](const float* factors) {
        // Subtracting zero broadcasts a number, and keeps the sign of a zero.
        return walk.has_uniform_factors ? *factors - Floats{}
                                        : load_as<Floats>(factors + pattern.phase_elements + i * kWordCount);
      };
      scale[i / kParts].parts[i % kParts] = load(walk.scale);
      shift[i / kParts].parts[i % kParts] = load(walk.shift);
    }
    return [=, &state](Widest::Type picked, int part) {
      static constexpr Byte kIntegers[kWidestBytes] = {};  // An integer's value does not matter to an overflow.
      Values<kTarget> values;
      RESTRIDE_UNROLL
      for (int i = 0; i < kParts; ++i) {
        const SignedWords words =
            kParts == 1 ? SignedWords(picked)
                        : load_widened<std::uint16_t>(reinterpret_cast<const Byte*>(&picked) + i * kWidestBytes / 2);
        values.parts[i] = __builtin_convertvector(words, Floats) * scale[part].parts[i] + shift[part].parts[i];
      }
      return values.are_finite() ? values.encoded() : encode_nonfinite(values, kIntegers, state);
    };
  });
}

}  // namespace
}  // namespace restride
