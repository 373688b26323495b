#include "banded.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "loops.h"
#include "tiling.h"

namespace restride {
namespace {

// What a copy needs for this schedule to beat the tiled one. That one casts in a pass of its own, so casts need less.
constexpr Index kLeastMatrixBytes = 8 << 10;
// The seam of a column this long costs little. Columns that lie apart write their seams through the cache, which costs
// twice as much.
constexpr Index kLongColumnBytes = 768;
constexpr Index kPlainCopyBytes = 2 << 10;  // An element this wide goes through the cache as fast as a plain copy.
constexpr Index kShortRunBytes = 768;  // In a tile. Half of it for single bytes, whose bands take the most shuffles.

// Direct bands. Memory takes scattered lines half again as fast in pairs as one by one.
constexpr Index kLeastBandBlocks = 2, kWideBandBytes = 512;
// Of a row. Two tiles of the tallest band, 128 rows, take half of a small second-level cache.
constexpr Index kChunkBytes = 2 << 10, kRunChunkBytes = 1 << 10, kWideChunkBytes = 8 << 10;
constexpr Index kLeastTileBytes = 32 << 10;
constexpr Index kRowsPerColumn = 4;  // Long columns matter more than long rows: they have fewer seams.

// Staged bands. Lines whose addresses differ by multiples of this compete for the same banks of the memory. Scattered,
// they are written at a third of its speed in pairs, and at full speed only in runs of this length.
constexpr Index kBankBytes = 512;
constexpr Index kFewColumns = 63;  // They make a strip too short to pay for its tables.
// Rows that are multiples of this apart fall into so few sets of the caches that a line of each does not stay there.
constexpr Index kCrowdedRowBytes = 2 << 10;
constexpr Index kAheadLines = 128;  // Of the prefetch in a strip: what is read while the memory answers, and some more.
constexpr Index kMostSlots = 256;   // Columns that wait at once for the ones that continue them.
static_assert(StagedStrip::kMostBlocks * kLineBytes == kBankBytes && Band::kRunBlocks * kLineBytes == kBankBytes);

// The offsets on one side of `count` indices of `axes`, from `first`. After the last index comes the first.
void list_offsets(const Axes& axes, Index Axis::*stride, Index first, Index count, Index* offsets) {
  const Axis inner = axes.empty() ? Axis{1, 0, 0} : axes[0];
  Index indices[64], outer_offset = 0, index = first % inner.size;
  first /= inner.size;
  for (std::size_t i = 1; i < axes.size(); first /= axes[i++].size) {
    indices[i] = first % axes[i].size;
    outer_offset += indices[i] * (axes[i].*stride);
  }
  for (Index* const end = offsets + count; offsets != end; index = 0) {
    for (const Index last = std::min(inner.size, index + (end - offsets)); index < last; ++index) {
      *offsets++ = outer_offset + index * (inner.*stride);
    }
    for (std::size_t i = 1; i < axes.size(); ++i) {
      outer_offset += axes[i].*stride;
      if (++indices[i] < axes[i].size) break;
      outer_offset -= axes[i].size * (axes[i].*stride);
      indices[i] = 0;
    }
  }
}

struct Matrices {
  Axes rows, columns, others;
};

// An axis that could continue both the rows and the columns goes to the side that needs it more.
Matrices matrices_of(const LineCopy& copy) {
  Matrices matrices{{}, {}, copy.axes};
  const auto extend = [&](Axes& side, Index Axis::*stride, Index width_bytes) {
    const auto next = std::find_if(matrices.others.begin(), matrices.others.end(),
                                   [&](const Axis& axis) { return axis.*stride == width_bytes * volume(side); });
    if (next == matrices.others.end()) return false;
    side.push_back(*next);
    matrices.others.erase(next);
    return true;
  };
  const auto add_rows = [&] { return extend(matrices.rows, &Axis::destination_stride, copy.width_bytes); };
  const auto add_columns = [&] { return extend(matrices.columns, &Axis::source_stride, copy.source_width_bytes); };
  add_rows();
  add_columns();
  while (volume(matrices.rows) < kRowsPerColumn * volume(matrices.columns) ? add_rows() || add_columns()
                                                                           : add_columns() || add_rows()) {
  }
  std::stable_sort(matrices.others.begin(), matrices.others.end(),
                   [](const Axis& a, const Axis& b) { return std::abs(a.source_stride) < std::abs(b.source_stride); });
  return matrices;
}

// Whether every column is whole lines, and starts as far into one as the first does.
bool share_misalignment(const Matrices& matrices, Index width_bytes) {
  Index all_strides = volume(matrices.rows) * width_bytes;
  for (const Axes* axes : {&matrices.columns, &matrices.others}) {
    for (const Axis& axis : *axes) all_strides |= axis.destination_stride;
  }
  return all_strides % kLineBytes == 0;
}

bool columns_adjoin(const Matrices& matrices, Index width_bytes) {
  return !matrices.columns.empty() && matrices.columns[0].destination_stride == volume(matrices.rows) * width_bytes;
}

// Whether this schedule wins even with slow non-temporal stores. It saves a cast its second pass, and reads long rows
// where the tiled schedule would wait for the memory at each short run.
bool outweighs_slow_stores(const LineCopy& copy, Index row_bytes, const Machine& machine) {
  if (copy.cast) return row_bytes >= 2 * kLineBytes;
  Axes axes{{copy.width_bytes, 1, 1}};
  axes.insert(axes.end(), copy.axes.begin(), copy.axes.end());
  const Axes tile = choose_tiling(axes, machine).tile;
  const Index run_bytes =
      std::min(run_bytes_of(tile, &Axis::source_stride), run_bytes_of(tile, &Axis::destination_stride));
  return run_bytes < (copy.width_bytes == 1 ? kShortRunBytes / 2 : kShortRunBytes);
}

class DirectBands : public Schedule {
 public:
  DirectBands(const LineCopy& copy, Matrices matrices, BandKernel kernel, bool writes_runs, const LineKernels& kernels)
      : copy_(copy), matrices_(std::move(matrices)), kernel_(kernel), kernels_(kernels) {
    const Index width = copy.width_bytes, source_width = copy.source_width_bytes;
    is_wide_ = width >= kLineBytes;
    block_rows_ = is_wide_ ? 1 : kLineBytes / width;
    row_count_ = volume(matrices_.rows);
    column_count_ = volume(matrices_.columns);
    block_count_ = divide_up(row_count_, block_rows_);

    const Index chunk_bytes = is_wide_ ? kWideChunkBytes : writes_runs ? kRunChunkBytes : kChunkBytes;
    const Index wanted_columns = std::clamp<Index>(chunk_bytes / source_width, 1, Workspace::kBandColumns / 2);
    const Index chunks = std::max<Index>(1, (column_count_ + wanted_columns / 2) / wanted_columns);
    chunk_columns_ = std::min(column_count_, round_up(divide_up(column_count_, chunks), block_rows_));
    const Index block_bytes = block_rows_ * chunk_columns_ * source_width;
    const Index least_blocks = is_wide_      ? divide_up(kWideBandBytes, width)
                               : writes_runs ? Band::kRunBlocks
                                             : kLeastBandBlocks;
    band_blocks_ = std::min(
        {std::max(least_blocks, kLeastTileBytes / block_bytes), block_count_, Workspace::kBandRows / 2 / block_rows_});
    band_blocks_ = divide_up(block_count_, divide_up(block_count_, band_blocks_));
    if (writes_runs) band_blocks_ = std::min(round_up(band_blocks_, Band::kRunBlocks), block_count_);
    band_count_ = divide_up(block_count_, band_blocks_);
    chunk_count_ = divide_up(column_count_, chunk_columns_);

    for (const Axis& axis : matrices_.others) loops_.push_back(loop_along(axis, 1));
    tile_count_ = band_count_ * chunk_count_ * volume(matrices_.others);
    tile_bytes_ = band_blocks_ * block_rows_ * chunk_columns_ * width;

    can_skew_ = !is_wide_ && share_misalignment(matrices_, width);
    has_adjoining_rows_ = chunk_count_ == 1 && matrices_.rows[0].source_stride == column_count_ * source_width &&
                          matrices_.rows[0].size >= band_blocks_ * block_rows_;
  }

  bool run(const Task& task) const override;

 private:
  struct Tile {
    Index band, chunk;
    Offsets matrix;
    Index* rows;
    Index listed_band;  // The one whose offsets `rows` has.
  };

  Index blocks_of(const Tile& tile) const { return std::min(band_blocks_, block_count_ - tile.band * band_blocks_); }
  Index columns_of(const Tile& tile) const {
    return std::min(chunk_columns_, column_count_ - tile.chunk * chunk_columns_);
  }
  Index source_offset_of(const Tile& tile) const {
    return tile.matrix.source + tile.chunk * chunk_columns_ * copy_.source_width_bytes;
  }
  void list_rows(Tile& tile, Index skew) const;
  RowPrefetch prefetch_of(const Tile& next, const Tile& tile, const Byte* source) const;

  const LineCopy copy_;
  const Matrices matrices_;
  const BandKernel kernel_;
  const LineKernels& kernels_;
  std::vector<Loop> loops_;
  bool is_wide_, can_skew_, has_adjoining_rows_;
  Index row_count_, column_count_, block_rows_, block_count_;
  Index band_blocks_, band_count_, chunk_columns_, chunk_count_;
};

// Lists the band's rows, each `skew` earlier, with one block before them and spare ones for the prefetch after.
void DirectBands::list_rows(Tile& tile, Index skew) const {
  if (tile.listed_band == tile.band) return;
  tile.listed_band = tile.band;
  const Index first = (tile.band * band_blocks_ - 1) * block_rows_ - skew;
  list_offsets(matrices_.rows, &Axis::source_stride, first + 2 * row_count_,
               (blocks_of(tile) + 1) * block_rows_ + RowPrefetch::kPrefetchedRows, tile.rows - block_rows_);
}

RowPrefetch DirectBands::prefetch_of(const Tile& next, const Tile& tile, const Byte* source) const {
  const Index rows = blocks_of(next) * block_rows_;
  const Index row_step = has_adjoining_rows_ ? divide_up(rows, RowPrefetch::kPrefetchedRows) : 1;
  Index row_bytes = row_step * columns_of(next) * copy_.source_width_bytes;
  // A row that does not start on a line ends in one line more.
  if (row_bytes > kLineBytes) row_bytes += kLineBytes / 2;
  const Index steps = divide_up(rows, row_step * RowPrefetch::kPrefetchedRows) * divide_up(row_bytes, kLineBytes);
  const Index lines = blocks_of(tile) * columns_of(tile) * block_rows_ * copy_.width_bytes / kLineBytes;
  return {source + source_offset_of(next),
          next.rows,
          next.rows + rows,
          row_step,
          row_bytes,
          divide_up(steps * RowPrefetch::kPaceUnit, lines)};
}

bool DirectBands::run(const Task& task) const {
  Workspace& workspace = task.workspace;
  LineWriter writer(copy_, kernels_, workspace);
  writer.state.slot_count = 1;
  const Index past_line = Index(reinterpret_cast<std::uintptr_t>(task.destination) % kLineBytes);
  Band band{};
  band.columns = workspace.band_columns;
  band.column_bytes = row_count_ * copy_.width_bytes;
  band.width_bytes = copy_.width_bytes;
  band.is_skewed = can_skew_ && past_line % copy_.width_bytes == 0;
  band.carried = workspace.carried;
  const Index skew = band.is_skewed ? past_line / copy_.width_bytes : 0;

  Odometer odometer(loops_, task.first_tile / band_count_ / chunk_count_);
  Tile tile{task.first_tile % band_count_, task.first_tile / band_count_ % chunk_count_, odometer.offsets(),
            workspace.band_rows[0] + block_rows_, -1};
  Tile next{0, 0, {}, workspace.band_rows[1] + block_rows_, -1};
  list_rows(tile, skew);
  Index listed_chunk = -1;
  for (Index i = task.first_tile; i < task.end_tile && !task.is_cancelled() && !writer.is_refused(); ++i) {
    next.band = tile.band + 1, next.chunk = tile.chunk, next.matrix = tile.matrix;
    if (next.band == band_count_) next.band = 0, ++next.chunk;
    if (next.chunk == chunk_count_) next.chunk = 0, odometer.advance(), next.matrix = odometer.offsets();
    list_rows(next, skew);
    if (listed_chunk != tile.chunk) {
      listed_chunk = tile.chunk;
      list_offsets(matrices_.columns, &Axis::destination_stride, tile.chunk * chunk_columns_, columns_of(tile),
                   workspace.band_columns);
    }
    band.rows = tile.rows;
    band.first_block = tile.band * band_blocks_;
    band.block_count = blocks_of(tile);
    band.column_count = columns_of(tile);
    band.continues = band.is_skewed || (i > task.first_tile && tile.band > 0);
    band.prefetch = prefetch_of(next, tile, task.source);
    kernel_(band, task.source + source_offset_of(tile), task.destination + tile.matrix.destination, writer.state);
    std::swap(tile, next);
  }
  return !writer.is_refused();
}

// Each tile is one strip.
class StagedBands : public Schedule {
 public:
  StagedBands(const LineCopy& copy, Matrices matrices, StripKernel kernel, const Machine& machine);

  bool run(const Task& task) const override;

 private:
  class Walker;

  const LineCopy copy_;
  const Matrices matrices_;
  const StripKernel kernel_;
  const LineKernels& kernels_;
  const Index row_count_, column_count_;
  const Index block_rows_, group_rows_, block_count_;
  std::vector<Loop> loops_;
  Index band_blocks_, band_count_, strip_columns_, strip_count_, piece_count_;
  Index ahead_rows_, ahead_strips_ = 1, streams_, slot_count_ = 1;
  bool can_skew_rows_, can_skew_columns_, rows_adjoin_;
};

StagedBands::StagedBands(const LineCopy& copy, Matrices matrices, StripKernel kernel, const Machine& machine)
    : copy_(copy),
      matrices_(std::move(matrices)),
      kernel_(kernel),
      kernels_(*machine.line_kernels),
      row_count_(volume(matrices_.rows)),
      column_count_(volume(matrices_.columns)),
      block_rows_(kLineBytes / copy.width_bytes),
      group_rows_(kLaneBytes / copy.width_bytes),
      block_count_(divide_up(row_count_, block_rows_)) {
  band_count_ = divide_up(block_count_, StagedStrip::kMostBlocks);
  band_blocks_ = divide_up(block_count_, band_count_);

  const Index row_bytes = column_count_ * copy.source_width_bytes, row_stride = matrices_.rows[0].source_stride;
  Index all_row_strides = 0;
  for (const Axis& axis : matrices_.rows) all_row_strides |= axis.source_stride;
  // A strip of one piece stays in the first-level cache. It needs rows that stay there too, and so many of them that
  // the next strip is far enough ahead to prefetch. Two wide strips take half of the second-level cache.
  const bool is_narrow = !copy.cast && band_blocks_ * block_rows_ >= kAheadLines &&
                         row_stride % kCrowdedRowBytes != 0 && row_bytes > kBankBytes;
  const Index wide_columns = std::clamp(machine.level_2_bytes / (4 * kBankBytes), kLineBytes, Workspace::kStripColumns);
  strip_count_ = divide_up(column_count_, is_narrow ? block_rows_ : wide_columns / block_rows_ * block_rows_);
  strip_columns_ = std::min(column_count_, round_up(divide_up(column_count_, strip_count_), block_rows_));
  piece_count_ = divide_up(strip_columns_, block_rows_);

  ahead_rows_ = is_narrow ? Workspace::kBandRows : round_up(divide_up(kAheadLines, piece_count_), group_rows_);
  if (strip_count_ == 1) ahead_strips_ = divide_up(kAheadLines, band_blocks_ * strip_columns_);
  rows_adjoin_ = std::any_of(matrices_.rows.begin(), matrices_.rows.end(),
                             [&](const Axis& axis) { return axis.source_stride == row_bytes; });
  streams_ = strip_count_ == 1 && rows_adjoin_ ? 1 : std::min(group_rows_, RowPrefetch::kPrefetchedRows);
  can_skew_rows_ = share_misalignment(matrices_, copy.width_bytes);
  can_skew_columns_ = strip_count_ > 1 && all_row_strides % kLaneBytes == 0;

  Index columns_between = 1;
  for (const Axis& axis : matrices_.columns) {
    const bool adjoins = axis.destination_stride == row_count_ * copy.width_bytes;
    if (adjoins && columns_between <= kMostSlots) slot_count_ = columns_between;
    columns_between *= axis.size;
  }
  for (const Axis& axis : matrices_.others) loops_.push_back(loop_along(axis, 1));
  tile_count_ = band_count_ * strip_count_ * volume(matrices_.others);
  tile_bytes_ = band_blocks_ * kLineBytes * strip_columns_;
}

// Takes one thread through its strips, and keeps the kernel's tables for as long as they hold.
class StagedBands::Walker {
 public:
  Walker(const StagedBands& bands, const Task& task)
      : bands_(bands),
        task_(task),
        workspace_(task.workspace),
        odometer_(bands.loops_, task.first_tile / bands.strip_count_ / bands.band_count_) {
    const auto past_line = [](const Byte* at) { return Index(reinterpret_cast<std::uintptr_t>(at) % kLineBytes); };
    const Index width = bands.copy_.width_bytes;
    staged_.is_skewed = bands.can_skew_rows_ && past_line(task.destination) % width == 0;
    staged_.columns_adjoin = bands.matrices_.columns.size() == 1 && columns_adjoin(bands.matrices_, width);
    staged_.slot_count = bands.slot_count_;
    staged_.columns = workspace_.strip_columns;
    lead_rows_ = staged_.is_skewed ? 0 : bands.block_rows_;
    early_rows_ = staged_.is_skewed ? past_line(task.destination) / width : lead_rows_;
    band_rows_ = bands.band_blocks_ * bands.block_rows_ + lead_rows_;
    if (bands.can_skew_columns_) {
      early_columns_ = past_line(task.source) / bands.copy_.source_width_bytes % bands.block_rows_;
    }

    // The shift of a line that is not skewed reads one lane more.
    strip_.piece_bytes = ((band_rows_ / bands.group_rows_ + 1) | 1) * (bands.group_rows_ | 1) * kLineBytes;
    strip_.prefetched = workspace_.strip_prefetches;
    strip_.prefetched_per_row = bands.piece_count_;
    next_ = {task.first_tile % bands.strip_count_, task.first_tile / bands.strip_count_ % bands.band_count_,
             odometer_.offsets(), nullptr, 0};
    list_rows(next_);
  }

  // Stages the next strip, and writes the one before.
  void turn(LineState& state) {
    const Place place = next_;
    advance();
    const Index begin = first_column_of(place.strip), count = first_column_of(place.strip + 1) - begin;
    const Index first_block = place.band * bands_.band_blocks_;
    const Index blocks = std::min(bands_.band_blocks_, bands_.block_count_ - first_block);
    const Index last_part = std::max(count - 2 * bands_.group_rows_, -begin);

    strip_.source = source_of(place);
    strip_.last_part = strip_.source + last_part * bands_.copy_.source_width_bytes;
    strip_.rows = place.rows;
    strip_.row_count = blocks * bands_.block_rows_ + lead_rows_;
    strip_.piece_count = divide_up(count, bands_.block_rows_);
    // The last strip may have one piece more, because of the skew.
    strip_.lanes =
        workspace_.strips + (strip_.lanes == workspace_.strips) * (bands_.piece_count_ + 1) * strip_.piece_bytes;
    plan_prefetch(place);
    bands_.kernel_(strip_, staged_, state);

    staged_.lanes = strip_.lanes;
    staged_.destination =
        task_.destination + place.matrix.destination + first_block * kLineBytes + list_columns(begin, count, last_part);
    staged_.column_count = count;
    staged_.band_bytes = blocks * kLineBytes;
    staged_.rest_bytes = bands_.row_count_ * bands_.copy_.width_bytes - first_block * kLineBytes;
    staged_.has_seams = first_block == 0 && early_rows_ > 0;
    staged_.first_slot = bands_.slot_count_ > 1 ? begin % bands_.slot_count_ : 0;
  }

  void write_last(LineState& state) { bands_.kernel_({}, staged_, state); }

 private:
  struct Place {
    Index strip, band;
    Offsets matrix;
    const Index* rows;
    Index rows_offset;  // To be added to each.
  };

  Index first_column_of(Index strip) const {
    if (strip == bands_.strip_count_) return bands_.column_count_;
    return std::max<Index>(strip * bands_.strip_columns_ - early_columns_, 0);
  }
  const Byte* source_of(const Place& place) const {
    return task_.source + place.matrix.source + place.rows_offset +
           first_column_of(place.strip) * bands_.copy_.source_width_bytes;
  }

  // Across the band, so that the source is read in long rows.
  void advance() {
    if (++next_.strip < bands_.strip_count_) return;
    next_.strip = 0;
    if (++next_.band == bands_.band_count_) next_.band = 0, odometer_.advance(), next_.matrix = odometer_.offsets();
    if (bands_.band_count_ > 1) list_rows(next_);
  }

  // Rows before the first and after the last wrap around. Bands of one axis that have none of those share their list.
  void list_rows(Place& place) {
    const Axes& rows = bands_.matrices_.rows;
    const Index first = place.band * bands_.band_blocks_ * bands_.block_rows_ - early_rows_;
    const bool is_even = rows.size() == 1 && first >= 0 && first + band_rows_ <= bands_.row_count_;
    place.rows_offset = is_even ? first * rows[0].source_stride : 0;
    if (std::exchange(has_even_rows_, is_even) && is_even) return;
    Index* const list = workspace_.band_rows[place.rows == workspace_.band_rows[0]];
    list_offsets(rows, &Axis::source_stride, is_even ? 0 : first + bands_.row_count_, band_rows_, list);
    place.rows = list;
    if (list == prefetched_rows_) prefetched_rows_ = nullptr;
  }

  void plan_prefetch(const Place& place) {
    if (prefetched_rows_ != place.rows) list_prefetches(place.rows);
    strip_.ahead_rows = std::min(bands_.ahead_rows_, strip_.row_count);
    strip_.origin = strip_.source + place.rows[early_rows_];
    const Byte* const next = source_of(next_) + next_.rows[early_rows_];
    strip_.next_origin = strip_.origin + (next - strip_.origin) * bands_.ahead_strips_;
    strip_.starts_rows = place.strip == 0 && !bands_.rows_adjoin_;
    strip_.next_starts_rows = next_.strip == 0 && !bands_.rows_adjoin_;
  }

  // Rows over 2 GiB apart overflow an entry, which only misses a prefetch.
  void list_prefetches(const Index* rows) {
    prefetched_rows_ = rows;
    std::int32_t* entry = workspace_.strip_prefetches;
    for (Index first = 0; first < band_rows_; first += bands_.streams_) {
      for (Index piece = 1; piece <= bands_.piece_count_; ++piece) {
        const Index end = std::min(piece * bands_.block_rows_, bands_.strip_columns_) * bands_.copy_.source_width_bytes;
        for (Index row = first; row < first + bands_.streams_; ++row) {
          *entry++ = std::int32_t(rows[row] - rows[early_rows_] + end - 1);
        }
      }
    }
    std::fill_n(entry, bands_.group_rows_, entry[-1]);  // For a strip with one piece more.
  }

  // Returns what is to be added to each column's offset in the destination.
  Index list_columns(Index begin, Index count, Index last_part) {
    const Axes& columns = bands_.matrices_.columns;
    const bool is_even = columns.size() == 1;
    const std::array<Index, 3> key{is_even ? 0 : begin, count, last_part};
    if (key != listed_columns_) {
      listed_columns_ = key;
      list_offsets(columns, &Axis::destination_stride, key[0], count, workspace_.band_columns);
      const Index side = bands_.group_rows_;
      for (Index column = 0, part = 0; column < count; ++part) {
        const Index vectors = part / 2 * strip_.piece_bytes + part % 2 * side * 2 * kLaneBytes;
        const Index first = std::min(column, last_part);
        for (const Index end = std::min(column + 2 * side, count); column < end; ++column) {
          const Index inside = column - first, lane = inside < side ? 2 * inside : 2 * (inside - side) + 1;
          workspace_.strip_columns[column] = {vectors + lane * kLaneBytes, workspace_.band_columns[column]};
        }
      }
    }
    return is_even ? begin * columns[0].destination_stride : 0;
  }

  const StagedBands& bands_;
  const Task& task_;
  Workspace& workspace_;
  Odometer odometer_;
  Place next_;
  SourceStrip strip_{};
  StagedStrip staged_{};
  // A band starts `early_rows_` before its place, and a strip `early_columns_`, so that both start on lines.
  Index band_rows_, lead_rows_, early_rows_, early_columns_ = 0;
  bool has_even_rows_ = false;
  const Index* prefetched_rows_ = nullptr;
  std::array<Index, 3> listed_columns_{};
};

bool StagedBands::run(const Task& task) const {
  LineWriter writer(copy_, kernels_, task.workspace);
  writer.state.slot_count = slot_count_;
  Walker walker(*this, task);
  for (Index i = task.first_tile; i < task.end_tile && !task.is_cancelled() && !writer.is_refused(); ++i) {
    walker.turn(writer.state);
  }
  walker.write_last(writer.state);
  return !writer.is_refused();
}

// Whether the columns are long enough for their seams, and the rows and the matrices for a kernel's loops.
bool is_large_enough(const Matrices& matrices, Index width, Index least_column_bytes, Index least_row_bytes,
                     Index least_matrix_bytes) {
  const Index column_bytes = volume(matrices.rows) * width, row_bytes = volume(matrices.columns) * width;
  return column_bytes >= least_column_bytes && row_bytes >= least_row_bytes &&
         row_bytes * volume(matrices.rows) >= least_matrix_bytes;
}

enum class Writing { kFromRegisters, kInRuns, kStaged };

// Where a line takes two registers, writing straight from them can be slow. A cast then loads its source in lanes, and
// a join goes through the stack.
Writing fastest_writing(const LineCopy& copy, const Matrices& matrices) {
  if (copy.cast) return Writing::kStaged;
  const Index row_stride = matrices.rows[0].source_stride, column_stride = matrices.columns[0].destination_stride;
  const bool has_few_columns = volume(matrices.columns) <= kFewColumns;
  const bool joins = !share_misalignment(matrices, copy.width_bytes);
  // A few columns can share two places among the banks.
  const bool crowds_banks = column_stride % (has_few_columns ? 2 * kBankBytes : kBankBytes) == 0;
  if (!joins && !crowds_banks) return Writing::kFromRegisters;
  if (has_few_columns) return Writing::kInRuns;
  // Runs beat strips if their squares fit the registers, and their rows stay in the cache. A square of 16 bits does not
  // fit, and takes each line in four visits. That pays only for joins, if the rows use every set of the first cache.
  const bool suits_runs = copy.width_bytes >= 4 ? row_stride % kCrowdedRowBytes != 0
                                                : copy.width_bytes == 2 && joins && row_stride % (2 * kLineBytes) != 0;
  return suits_runs ? Writing::kInRuns : Writing::kStaged;
}

}  // namespace

std::unique_ptr<Schedule> banded_schedule(const LineCopy& copy, const Machine& machine) {
  const LineKernels& kernels = *machine.line_kernels;
  const ReaderKernels* reader = copy.cast ? kernels.for_cast(*copy.cast) : kernels.for_copy(copy.width_bytes);
  const Index width = copy.width_bytes;
  const bool is_wide = width >= kLineBytes && width < kLongRunBytes;
  const bool is_number = copy.cast ? width == kFormats[copy.cast->target].width_bytes : kLaneBytes % width == 0;
  const Index least_bytes = copy.cast                 ? kNonTemporalLineBytes
                            : width < kPlainCopyBytes ? kColdBytes
                                                      : kNonTemporalBytes;
  if (!reader || !(is_wide || is_number) || !machine.may_bypass_cache(copy.bytes(), least_bytes)) return nullptr;

  Matrices matrices = matrices_of(copy);
  if (matrices.rows.empty()) return nullptr;
  const bool adjoins = columns_adjoin(matrices, width);
  const bool has_cheap_seams = is_wide || copy.cast || share_misalignment(matrices, width);
  const Index least_adjoining_bytes = has_cheap_seams ? 2 * kLineBytes : kLongColumnBytes;
  const Index least_apart_bytes = copy.cast || is_wide ? kLongColumnBytes : 2 * kLongColumnBytes;
  const bool rows_adjoin = matrices.rows[0].source_stride == volume(matrices.columns) * copy.source_width_bytes;
  const bool may_buffer = reader->transpose_strip && !is_wide && !machine.prefers_cached_runs();
  // Rows under a line waste no reads if they adjoin. Only runs join so few columns quickly, and groups of single bytes
  // would overlap too much.
  const bool may_be_narrow =
      rows_adjoin && width > 1 && !machine.prefers_cached_runs() && (has_cheap_seams || may_buffer);
  const Index least_row_bytes = copy.cast ? kLaneBytes : may_be_narrow ? kLaneBytes + 1 : kLineBytes;
  const bool can_be_direct = is_large_enough(matrices, width, adjoins ? least_adjoining_bytes : least_apart_bytes,
                                             least_row_bytes, kLeastMatrixBytes);
  const bool can_be_staged =
      may_buffer && is_large_enough(matrices, width, adjoins ? 2 * kLineBytes : least_apart_bytes,
                                    rows_adjoin ? 2 * kLaneBytes : kLineBytes, kLeastMatrixBytes);
  const Writing writing = may_buffer && can_be_direct ? fastest_writing(copy, matrices) : Writing::kFromRegisters;
  // What is too short for direct bands is left to the tiled schedule for as long as that keeps it in the cache.
  if (can_be_staged &&
      (can_be_direct ? writing == Writing::kStaged : machine.may_bypass_cache(copy.bytes(), kNonTemporalBytes))) {
    return std::make_unique<StagedBands>(copy, std::move(matrices), reader->transpose_strip, machine);
  }
  if (!can_be_direct) return nullptr;
  if (machine.prefers_cached_runs() && !outweighs_slow_stores(copy, volume(matrices.columns) * width, machine)) {
    return nullptr;
  }
  const bool writes_runs = writing == Writing::kInRuns;
  const BandKernel kernel = is_wide ? reader->move : writes_runs ? reader->transpose_in_runs : reader->transpose;
  return std::make_unique<DirectBands>(copy, std::move(matrices), kernel, writes_runs, kernels);
}

}  // namespace restride
