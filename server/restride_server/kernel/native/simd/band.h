// The kernels of direct bands (see banded.h).
#pragma once

#include "readers.h"
#include "transpose.h"

namespace restride {
namespace {

class RowPrefetcher {
 public:
  explicit RowPrefetcher(const RowPrefetch& plan) : plan_(plan), next_(plan.rows), pace_(plan.pace) { open_rows(); }

  RESTRIDE_INLINE void advance(Index written_lines) {
    Index owed = owed_ + written_lines * pace_, at = at_;
    for (; owed > 0; owed -= RowPrefetch::kPaceUnit) {
      RESTRIDE_UNROLL
      for (const Byte* end : ends_) __builtin_prefetch(end + at, 0, 2);
      at += kLineBytes;
      if (__builtin_expect(at >= 0, false)) open_rows(), at = at_;
    }
    owed_ = owed, at_ = at;
  }

 private:
  RESTRIDE_INLINE void open_rows() {
    at_ = -plan_.row_bytes;
    if (next_ >= plan_.end) return void(pace_ = 0);
    RESTRIDE_UNROLL
    for (const Byte*& end : ends_) end = plan_.source + *next_ + plan_.row_bytes, next_ += plan_.row_step;
  }

  const RowPrefetch& plan_;
  const Index* next_;
  const Byte* ends_[RowPrefetch::kPrefetchedRows] = {};
  Index pace_, at_, owed_ = 0;
};

// Calls `body` with 0 up to kCount, and unrolls the loop only if asked to.
template <int kCount, bool kUnrolls, class Body>
RESTRIDE_INLINE void count_up(Body body) {
  if constexpr (kUnrolls) {
    RESTRIDE_UNROLL
    for (int i = 0; i < kCount; ++i) body(i);
  } else {
    for (int i = 0; i < kCount; ++i) body(i);
  }
}

// A block as wide as it is tall. It is made of four groups of columns, a lane each. All four are loaded before any is
// transposed, so a line of the source is fetched once even if the rows evict each other. Where a band has too few
// columns for that, one group stands alone.
template <class Reader, int kGroups = kLineLanes>
class Square {
 public:
  static constexpr int kSide = kLaneBytes / Reader::kTargetBytes, kRows = kLineLanes * kSide;
  // A larger square takes so long to read that half of its prefetches are issued meanwhile.
  static constexpr bool kFitsRegisters = kSide * kGroups <= 16 && kSide < 16;

  // Group g starts at the column `start_of(g)`. `prefetch(lines)` is called between the rows of a large square.
  template <class StartOf, class Prefetch>
  RESTRIDE_INLINE void read(const Byte* source, const Index* rows, int group_count, StartOf start_of, Prefetch prefetch,
                            CastState& state) {
    count_up<kSide, kFitsRegisters>([&](int i) {
      count_up<kLineParts, true>([&](int part) {
        const Byte* from[RESTRIDE_LANES];
        count_up<RESTRIDE_LANES, true>(
            [&](int lane) { from[lane] = source + rows[(part * RESTRIDE_LANES + lane) * kSide + i]; });
        count_up<kGroups, true>([&](int group) {
          const Index offset = start_of(group) * Reader::kSourceBytes;
          if (group >= group_count) return;
          groups_[group][part][i] = Reader::read_lanes([&](int lane) { return from[lane] + offset; }, state);
        });
      });
      if (!kFitsRegisters) prefetch(group_count / 2);
    });
  }

  // Calls `write(i, line)` for each column of a group.
  template <class Write>
  RESTRIDE_INLINE void transpose(int group, Write write) const {
    Widest::Type v[kLineParts][kSide];
    count_up<kLineParts, true>([&](int part) {
      count_up<kSide, true>([&](int i) { v[part][i] = groups_[group][part][i]; });
      if constexpr (kSide > 1) transpose_squares<kSide, RESTRIDE_LANES>(v[part]);
    });
    count_up<kSide, true>([&](int i) { write(i, Line::of([&](int part) { return v[part][i]; })); });
  }

 private:
  Widest::Type groups_[kGroups][kLineParts][kSide];
};

// Writes the line that ends in a column's block, which is at `to`, unless fewer than `least_carried` of that line's
// bytes are of the block before. Then the column does not fill the line, and leaves it to the seam.
RESTRIDE_INLINE void write_joined(const Line& block, Byte* carried, Byte* to, Index least_carried) {
  const Index count = past_line(to);
  if (count >= least_carried) join(Line::load(carried), block, count).store_nontemporal(to - count);
  block.store(carried);
}

// Nearly all the work: the blocks of `count` columns from `block` on, which have no seam, straight from registers. It
// takes a whole square at a time, or else one group, of which the last may overlap the columns before.
template <class Reader, bool kIsSkewed, bool kIsSquare>
__attribute__((noinline)) RESTRIDE_KERNEL transpose_inside(const Band& band, Index column, Index count, Index block,
                                                           const Byte* source, Byte* destination,
                                                           RowPrefetcher& prefetcher, CastState& state) {
  constexpr int kGroups = kIsSquare ? kLineLanes : 1;
  using Block = Square<Reader, kGroups>;
  constexpr int kColumns = kGroups * Block::kSide;
  constexpr bool kPrefetchesInside = kIsSquare && !Block::kFitsRegisters;
  if (kIsSquare) count = kColumns;
  source += column * Reader::kSourceBytes;
  if (kIsSkewed) destination -= past_line(destination);
  const Index* const columns = band.columns + column;
  const auto carried = band.carried + column;
  for (; block < band.block_count; ++block) {
    const Index at = (band.first_block + block) * kLineBytes, least_carried = at + kLineBytes - band.column_bytes;
    for (Index done = 0; done < count; done += kColumns) {
      const Index first = done + kColumns < count ? done : count - kColumns;
      Block square;
      square.read(
          source + first * Reader::kSourceBytes, band.rows + block * Block::kRows, kGroups,
          [](int group) { return group * Block::kSide; }, [&](int lines) { prefetcher.advance(lines); }, state);
      count_up<kGroups, Block::kFitsRegisters>([&](int group) {
        square.transpose(group, [&](Index i, const Line& line) {
          i += first + group * Block::kSide;
          if (!kIsSquare && i < done) return;
          Byte* const to = destination + at + columns[i];
          kIsSkewed ? line.store_nontemporal(to) : write_joined(line, carried[i], to, least_carried);
        });
        if (kPrefetchesInside) prefetcher.advance(Block::kSide / 2);
      });
      if (!kPrefetchesInside) prefetcher.advance(first + kColumns - done);
    }
  }
}

// Transposes `block_count` blocks of kGroups groups into a buffer, and writes each column from `done` on as one run. A
// join is then only a load that is not aligned.
template <class Reader, int kGroups>
__attribute__((noinline)) RESTRIDE_KERNEL transpose_run(const Band& band, Index done, Index block, Index block_count,
                                                        const Byte* source, Byte* destination,
                                                        RowPrefetcher& prefetcher, CastState& state) {
  using Block = Square<Reader, kGroups>;
  constexpr int kColumns = kGroups * Block::kSide;
  const Index first = done + kColumns < band.column_count ? done : band.column_count - kColumns, skipped = done - first;
  const bool is_joined = !band.is_skewed;
  const auto carried = band.carried + done;
  const Index* const rows = band.rows + block * Block::kRows;
  source += first * Reader::kSourceBytes;

  alignas(kLineBytes) Byte runs[kColumns][(1 + Band::kRunBlocks) * kLineBytes];  // The block before comes first.
  for (Index i = skipped; is_joined && i < kColumns; ++i) Line::load(carried[i - skipped]).store(runs[i]);
  for (Index at = 0; at < block_count; ++at) {
    Block square;
    square.read(
        source, rows + at * Block::kRows, kGroups, [](int group) { return group * Block::kSide; }, [](int) {}, state);
    count_up<kGroups, true>([&](int group) {
      square.transpose(
          group, [&](int i, const Line& line) { line.store(runs[group * Block::kSide + i] + (1 + at) * kLineBytes); });
    });
    prefetcher.advance((kColumns - skipped + at % 2) / 2);
  }

  const Index begin = (band.first_block + block) * kLineBytes, run_bytes = block_count * kLineBytes;
  const Index rest_bytes = band.column_bytes - begin;
  const Index* const columns = band.columns + done;
  for (Index i = skipped; i < kColumns; ++i) {
    Byte* const to = destination + columns[i - skipped] + begin;
    const Index early_bytes = past_line(to);
    const Byte* const from = runs[i] + kLineBytes - (is_joined ? early_bytes : 0);
    // A line that the column does not fill is left to the seam.
    const Index bytes = run_bytes - (run_bytes - early_bytes > rest_bytes ? kLineBytes : 0);
    for (Index at = 0; at < bytes; at += kLineBytes) Line::load(from + at).store_nontemporal(to - early_bytes + at);
    if (is_joined) Line::load(runs[i] + run_bytes).store(carried[i - skipped]);
    prefetcher.advance((block_count + 1) / 2);
  }
}

// As `transpose_inside` for all columns, but in runs.
template <class Reader>
void transpose_runs(const Band& band, Index block, const Byte* source, Byte* destination, RowPrefetcher& prefetcher,
                    CastState& state) {
  constexpr int kGroups = Square<Reader>::kFitsRegisters ? kLineLanes : 1, kSide = Square<Reader>::kSide;
  for (; block < band.block_count; block += Band::kRunBlocks) {
    const Index blocks = band.block_count - block < Band::kRunBlocks ? band.block_count - block : Band::kRunBlocks;
    Index done = 0;
    for (; done + kGroups * kSide <= band.column_count; done += kGroups * kSide) {
      transpose_run<Reader, kGroups>(band, done, block, blocks, source, destination, prefetcher, state);
    }
    for (; done < band.column_count; done += kSide) {
      transpose_run<Reader, 1>(band, done, block, blocks, source, destination, prefetcher, state);
    }
  }
}

// Puts one block of `count` columns into `lines`. The last group may overlap the one before, or the columns before.
template <class Reader>
__attribute__((noinline)) RESTRIDE_KERNEL transpose_to(Byte (*lines)[kLineBytes], Index count, const Byte* source,
                                                       const Index* rows, RowPrefetcher& prefetcher, CastState& state) {
  constexpr int kSide = Square<Reader>::kSide;
  const int group_count = int(count + kSide - 1) / kSide;
  const auto start_of = [&](int group) { return (group + 1) * kSide < count ? group * kSide : count - kSide; };
  Square<Reader> square;
  square.read(source, rows, group_count, start_of, [&](int lines) { prefetcher.advance(lines); }, state);
  for (int group = 0; group < group_count; ++group) {
    const auto first = lines + start_of(group);
    square.transpose(group, [&](int i, const Line& line) { line.store(first[i]); });
  }
}

template <class Reader, bool kWritesRuns = false>
void transpose_band(const Band& band, const Byte* source, Byte* destination, LineState& state) {
  constexpr int kSide = Square<Reader>::kSide, kRows = Square<Reader>::kRows;
  const bool has_seam = band.first_block == 0 && (!band.is_skewed || past_line(destination));
  const Index first_inside = has_seam ? 1 : 0;
  RowPrefetcher prefetcher(band.prefetch);
  alignas(kLineBytes) Byte buffer[kSide + kRows][kLineBytes];
  const auto lines = buffer + kSide;

  for (Index column = 0; column < band.column_count; column += kRows) {
    const Index count = band.column_count - column < kRows ? band.column_count - column : kRows;
    const Index* const columns = band.columns + column;
    const auto carried = band.carried + column;
    const auto for_each_line = [&](Index block, auto write) {
      transpose_to<Reader>(lines, count, source + column * Reader::kSourceBytes, band.rows + block * kRows, prefetcher,
                           state.cast);
      for (Index i = 0; i < count; ++i) write(i, Line::load(lines[i]));
      if (block >= 0) prefetcher.advance(Square<Reader>::kFitsRegisters ? count : (count + 1) / 2);
    };

    if (!band.continues) for_each_line(-1, [&](Index i, const Line& line) { line.store(carried[i]); });
    const Index column_bytes = band.column_bytes;
    if (has_seam && band.is_skewed) {
      // A line has its column's last bytes, and then its first.
      WriteCombiningBuffer& combining = *state.combining;
      const Index tail_bytes = past_line(destination);
      Line before = Line::load(combining.tails[0]);
      Byte* before_end = combining.tail_ends[0];
      const auto hold = [&] { before.store(combining.tails[0]), combining.tail_ends[0] = before_end; };
      for_each_line(0, [&](Index i, const Line& line) {
        Byte* const start = destination + columns[i];
        if (start == before_end) {
          blend(before, line, tail_bytes).store_nontemporal(start - tail_bytes);
        } else {
          hold();
          start_column_apart(combining, 0, line, start);
        }
        before = line, before_end = start + column_bytes;
      });
      hold();
    } else if (has_seam) {
      for_each_line(0, [&](Index i, const Line& head) {
        write_seam(state, head, Line::load(carried[i]), destination + columns[i], column_bytes);
        head.store(carried[i]);
      });
    }
    if constexpr (!kWritesRuns) {
      const auto inside =
          band.is_skewed
              ? (count == kRows ? transpose_inside<Reader, true, true> : transpose_inside<Reader, true, false>)
              : (count == kRows ? transpose_inside<Reader, false, true> : transpose_inside<Reader, false, false>);
      inside(band, column, count, first_inside, source, destination, prefetcher, state.cast);
    }
  }
  if constexpr (kWritesRuns) transpose_runs<Reader>(band, first_inside, source, destination, prefetcher, state.cast);
}

// Each element writes the lines that end in it. Only the first of them needs bytes of the element before.
template <class Reader>
RESTRIDE_KERNEL move_band(const Band& given, const Byte* source, Byte* destination, LineState& state) {
  const Band band = given;
  const Index width = band.width_bytes;
  RowPrefetcher prefetcher(given.prefetch);
  for (Index column = 0; column < band.column_count; ++column, source += source_bytes_for<Reader>(width)) {
    const auto read = [&](Index row, Index at) {
      return read_line<Reader>(source + band.rows[row] + source_bytes_for<Reader>(at), state.cast);
    };
    Byte* to = destination + band.columns[column] + band.first_block * width;
    for (Index row = 0; row < band.block_count; ++row, to += width) {
      const Index before = past_line(to);
      if (before % Reader::kTargetBytes != 0) {
        // A cast makes whole numbers, and this column's lines start inside one.
        for_each_step(width, kLineBytes, [&](Index at) { read(row, at).store(to + at); });
        continue;
      }
      if (band.first_block + row == 0) {
        write_seam(state, read(0, 0), read(-1, width - kLineBytes), to, band.column_bytes);
      } else if (kLineParts > 1 && before % kLaneBytes == 0) {
        // Joining two registers to two takes a trip through the stack, and lanes need none.
        const Byte* const early = source + band.rows[row - 1] + source_bytes_for<Reader>(width - before);
        const Byte* const late = source + band.rows[row] - source_bytes_for<Reader>(before);
        Line::of([&](int part) {
          const auto lane_at = [&](int lane) {
            const Index at = part * kWidestBytes + lane * kLaneBytes;
            return (at < before ? early : late) + source_bytes_for<Reader>(at);
          };
          return Reader::read_lanes(lane_at, state.cast);
        }).store_nontemporal(to - before);
      } else {
        const Line head = read(row, 0);
        (before ? join(read(row - 1, width - kLineBytes), head, before) : head).store_nontemporal(to - before);
      }
      prefetcher.advance(1);
      for (Index at = kLineBytes - before; at + kLineBytes <= width; at += kLineBytes) {
        read(row, at).store_nontemporal(to + at);
        prefetcher.advance(1);
      }
    }
  }
}

}  // namespace
}  // namespace restride
