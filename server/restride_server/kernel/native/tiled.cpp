#include "tiled.h"

#include <algorithm>
#include <cstdlib>

namespace restride {
namespace {

// One side of a box, laid out in a buffer as padded runs.
struct Buffered {
  Axes box;                   // With that side's strides those of the buffer.
  std::vector<Offsets> runs;  // From the tensor (as the source) to the buffer (as the destination).
  Index run_bytes = 1;
  Index origin = 0;  // Of the box in the buffer.
  Index size_bytes = 0;
};

// A run stops taking axes once it has `enough_bytes`. Strides between runs are odd numbers of lines, so that the runs
// spread over all the sets of a cache.
Buffered lay_out(const Axes& box, Index Axis::*stride, Index enough_bytes) {
  Buffered buffered{box, {}};
  Axes outer;
  for (const int i : order_by(box, stride)) {
    const Index size = box[i].size, tensor_stride = box[i].*stride;
    if (size == 1) continue;
    if (outer.empty() && buffered.run_bytes < enough_bytes && std::abs(tensor_stride) == buffered.run_bytes) {
      if (tensor_stride < 0) buffered.origin -= (size - 1) * tensor_stride;
      buffered.size_bytes = buffered.run_bytes *= size;
    } else {
      const Index pitch = (divide_up(buffered.size_bytes, kLineBytes) | 1) * kLineBytes;
      outer.push_back({size, tensor_stride, pitch});
      buffered.box[i].*stride = pitch;
      buffered.size_bytes = size * pitch;
    }
  }
  buffered.runs = enumerate(outer, {-buffered.origin, 0});
  return buffered;
}

// The lines of one side of a tile, in the order that memory delivers fastest: from several pages at a time.
std::vector<Index> lines_of(const Axes& tile, Index Axis::*stride) {
  constexpr Index kPageBytes = 4096, kPagesAtOnce = 4;
  if (run_bytes_of(tile, stride) < kLineBytes) return {};
  const Buffered side = lay_out(tile, stride, volume(tile));
  struct Piece {
    Index first, last;  // Bytes.
  };
  std::vector<Piece> pieces;
  for (const Offsets& run : side.runs) {
    for (Index at = 0; at < side.run_bytes; at += kPageBytes) {
      pieces.push_back({run.source + at, run.source + std::min(at + kPageBytes, side.run_bytes) - 1});
    }
  }
  std::vector<Index> lines;
  for (std::size_t first = 0; first < pieces.size(); first += kPagesAtOnce) {
    const std::size_t end = std::min<std::size_t>(first + kPagesAtOnce, pieces.size());
    // A run that does not start on a line has its last byte in one line more.
    for (Index at = 0; at < std::min(kPageBytes, side.run_bytes) + kLineBytes - 1; at += kLineBytes) {
      for (std::size_t i = first; i < end; ++i) {
        const Piece& piece = pieces[i];
        if (piece.first + at < piece.last + kLineBytes) lines.push_back(std::min(piece.first + at, piece.last));
      }
    }
  }
  return lines;
}

// The order of a box's axes in a buffer between two passes. First comes a pixel: the axes that are contiguous on the
// `near` side, short of a lane and of the `far` side's fastest axis. The rest follow as they lie on the far side.
std::vector<int> order_between(const Axes& box, Index Axis::*near, Index Axis::*far) {
  std::vector<int> order = order_by(box, far);
  auto placed = order.begin() + 1;
  Index run_bytes = box[0].size;
  for (const int i : order_by(box, near)) {
    if (i == 0 || box[i].size == 1) continue;
    if (box[i].*near != run_bytes || box[i].*far == box[0].size || run_bytes * box[i].size >= kLaneBytes) break;
    const auto found = std::find(placed, order.end(), i);
    std::rotate(placed++, found, found + 1);
    run_bytes *= box[i].size;
  }
  return order;
}

// `axes` with the sizes of `box`.
Axes resized(Axes axes, const Axes& box) {
  for (std::size_t i = 0; i < axes.size(); ++i) axes[i].size = box[i].size;
  return axes;
}

// The loops that take `box` through `whole`.
std::vector<Loop> loops_of(const Axes& whole, const Axes& box) {
  std::vector<Loop> loops;
  for (std::size_t i = 0; i < whole.size(); ++i) {
    if (box[i].size < whole[i].size) loops.push_back(loop_along(whole[i], box[i].size));
  }
  return loops;
}

}  // namespace

TiledSchedule::TiledSchedule(const Axes& axes, const Machine& machine) : kernels_(machine.kernels) {
  Tiling tiling = choose_tiling(axes, machine);
  is_nontemporal_ = tiling.is_nontemporal;
  place_tiles(axes, tiling.tile);
  place_microtiles(axes, tiling.tile, tiling.microtile);
  if (!plan_two_passes(tiling.microtile) && tiling.packs &&
      !Microkernel(tiling.microtile, kernels_).reads_whole_lines()) {
    plan_packing(tiling.microtile);
  }
  plan_writing(tiling.microtile);
  if (tiling.prefetches) plan_prefetching(tiling.tile, tiling.tile[0].size);
}

TiledSchedule::TiledSchedule(const Cast& cast, const CastAxes& axes, const Machine& machine)
    : kernels_(machine.kernels) {
  const Index source_width_bytes = kFormats[cast.source].width_bytes;
  Tiling tiling = choose_cast_tiling(axes.data, source_width_bytes, Workspace::kCastElements, machine);
  tiling.tile = resized(axes.data, tiling.tile);
  tiling.microtile = resized(axes.data, tiling.microtile);
  is_nontemporal_ = tiling.is_nontemporal;
  place_tiles(axes.data, tiling.tile);
  place_microtiles(axes.data, tiling.tile, tiling.microtile);
  place_factors(axes.factors, tiling);
  caster_.emplace(cast, CastAxes{tiling.microtile, resized(axes.factors, tiling.microtile)}, kernels_);
  plan_writing(caster_->buffered_box());
  if (tiling.prefetches) plan_prefetching(tiling.tile, source_width_bytes);
}

void TiledSchedule::place_tiles(const Axes& whole, const Axes& tile) {
  constexpr Index kPiecesForASpare = 8;
  tile_bytes_ = volume(tile);
  Index later_strides = 0;
  for (std::size_t i = 0; i < whole.size(); ++i) {
    if (!tile_loops_.empty()) later_strides |= whole[i].destination_stride;
    if (tile[i].size < whole[i].size) tile_loops_.push_back(loop_along(whole[i], tile[i].size));
  }
  if (tile_loops_.empty()) return;
  Loop& first = tile_loops_[0];
  const Index stride = first.axis.destination_stride;
  shifts_ = stride < kLineBytes && kLineBytes % stride == 0 && first.count >= kPiecesForASpare &&
            (later_strides | first.piece_size * stride) % kLineBytes == 0;
  if (shifts_) first.count = divide_up(first.axis.size + kLineBytes / stride - 1, first.piece_size);
  for (const Loop& loop : tile_loops_) tile_count_ *= loop.count;
}

// Microtiles that follow each other along the first axis that cuts the destination continue each other's runs, so they
// share slots. Here `first_slot` counts such groups.
void TiledSchedule::place_microtiles(const Axes& whole, const Axes& tile, const Axes& microtile) {
  std::vector<Loop> loops;
  Index count = 1, sharing = 0;
  for (std::size_t i = 0; i < tile.size(); ++i) {
    if (microtile[i].size == whole[i].size) continue;
    loops.push_back(loop_along(tile[i], microtile[i].size));
    count *= loops.back().count;
    if (!sharing) sharing = count;
  }
  Odometer odometer(loops, 0);
  for (Index i = 0; i < count; ++i, odometer.advance()) {
    microtiles_.push_back({odometer.offsets(), sharing ? i / sharing : 0, {0, 0}});
  }
}

// The scales and shifts follow the same loops as the data.
void TiledSchedule::place_factors(const Axes& factors, const Tiling& tiling) {
  factor_loops_ = loops_of(factors, tiling.tile);
  if (shifts_) factor_loops_[0].count = tile_loops_[0].count;
  const std::vector<Loop> loops = loops_of(resized(factors, tiling.tile), tiling.microtile);
  Odometer odometer(loops, 0);
  for (PlacedMicrotile& placed : microtiles_) {
    placed.factor_offsets = odometer.offsets();
    odometer.advance();
  }
}

// A side that is shorter than a lane has a vector kernel only as the channels of dense pixels. Where the pixels lie
// apart, one pass takes them between planes and a dense buffer, and the other moves each pixel as one element. If that
// pays, this makes the source of `microtile` that buffer.
bool TiledSchedule::plan_two_passes(Axes& microtile) {
  constexpr Index kLeastBytes = 512;
  const Index bytes = volume(microtile), width = microtile[0].size;
  if (width >= kLaneBytes / 2 || bytes < kLeastBytes || bytes > Workspace::kPackingBytes) return false;
  if (!Microkernel(microtile, kernels_).moves_elements()) return false;

  for (const bool interleaves : {true, false}) {
    const auto source = &Axis::source_stride, destination = &Axis::destination_stride;
    Axes first = microtile, second = microtile;
    Index stride = 1;
    for (const int i :
         interleaves ? order_between(microtile, destination, source) : order_between(microtile, source, destination)) {
      first[i].destination_stride = second[i].source_stride = stride;
      stride *= microtile[i].size;
    }
    if (Microkernel(interleaves ? first : second, kernels_).moves_elements()) continue;
    first_pass_.emplace(first, kernels_);
    microtile = second;
    return true;
  }
  return false;
}

// Makes the source of `microtile` the packing buffer, if it fits there.
void TiledSchedule::plan_packing(Axes& microtile) {
  Buffered packed = lay_out(microtile, &Axis::source_stride, 4 * kLineBytes);
  if (packed.run_bytes < kLineBytes || packed.size_bytes > Workspace::kPackingBytes) return;
  packed_runs_ = std::move(packed.runs);
  packed_run_bytes_ = packed.run_bytes;
  packed_origin_ = packed.origin;
  microtile = packed.box;
}

void TiledSchedule::plan_writing(const Axes& microtile) {
  kernel_.emplace(microtile, kernels_);
  if (is_nontemporal_) plan_staging(microtile);
}

void TiledSchedule::plan_staging(Axes microtile) {
  if (microtile[0].size >= kLongRunBytes) return;
  const Buffered staged = lay_out(microtile, &Axis::destination_stride, volume(microtile));
  const Index run_count = Index(staged.runs.size()), slot_count = (microtiles_.back().first_slot + 1) * run_count;
  if (staged.run_bytes < kLineBytes || staged.size_bytes + 2 * kLineBytes > Workspace::kStagingBytes ||
      slot_count > WriteCombiningBuffer::kSlots) {
    is_nontemporal_ = false;
    return;
  }
  for (const Offsets& run : staged.runs) staged_runs_.push_back({run.destination, run.source});
  for (PlacedMicrotile& placed : microtiles_) placed.first_slot *= run_count;
  staged_run_bytes_ = staged.run_bytes;
  staged_bytes_ = round_up(staged.size_bytes, kLineBytes) + kLineBytes;
  slot_count_ = slot_count;
  staging_kernel_.emplace(staged.box, kernels_);
  staged_pace_bytes_ = round_up(divide_up(volume(microtile), blocks_per_microtile()), kLineBytes);
}

void TiledSchedule::plan_prefetching(const Axes& tile, Index source_width_bytes) {
  constexpr Index kLevel1ShareBytes = 20 << 10;
  Axes source_tile = tile;
  source_tile[0].size = source_width_bytes;
  const std::vector<Index> read = lines_of(source_tile, &Axis::source_stride);
  const std::vector<Index> written = is_nontemporal_ ? std::vector<Index>() : lines_of(tile, &Axis::destination_stride);
  line_count_ = Index(std::max(read.size(), written.size()));
  const auto pace_for = [&](Index blocks) { return divide_up(line_count_, blocks * Index(microtiles_.size())); };
  pace_ = pace_for(blocks_per_microtile());
  nontemporal_pace_ = pace_for(kernel_->nontemporal_block_count() + packing_blocks());
  fits_level_1_ = line_count_ * kLineBytes * (is_nontemporal_ ? 1 : 2) <= kLevel1ShareBytes;
  lines_.resize(line_count_ + std::max(pace_, nontemporal_pace_));
  for (std::size_t i = 0; i < read.size(); ++i) lines_[i].source = read[i];
  for (std::size_t i = 0; i < written.size(); ++i) lines_[i].destination = written[i];
}

Index TiledSchedule::packing_blocks() const {
  if (first_pass_) return first_pass_->block_count();
  return caster_ ? caster_->block_count() : Index(packed_runs_.size()) / kRunsPackedPerBlock;
}

Index TiledSchedule::blocks_per_microtile() const {
  return (staging_kernel_ ? staging_kernel_ : kernel_)->block_count() + packing_blocks();
}

bool TiledSchedule::run(const Task& task) const {
  const Byte* const source = task.source;
  Byte* const destination = task.destination;
  Workspace& workspace = task.workspace;
  std::optional<Caster::Progress> casting;
  if (caster_) casting.emplace(*caster_, workspace);
  const auto is_refused = [&] { return casting && casting->state.is_refused; };
  const Runs packed{packed_runs_.data(), Index(packed_runs_.size()), packed_run_bytes_};
  Pipeline pipeline{};
  Pipeline::WriteBack& write_back = pipeline.write_back;
  write_back.run_bytes = staged_run_bytes_;
  write_back.combining = &workspace.combining;
  // One microtile is made while the one before is written back.
  Byte *making = workspace.staged + kLineBytes, *made = making + staged_bytes_;
  const auto drain = [&] {
    if (write_back.to != write_back.end || write_back.next_run != write_back.end_run) kernels_.drain(write_back);
    write_back.pace_bytes = 0;
  };

  const Index past_line = Index(reinterpret_cast<std::uintptr_t>(destination) % kLineBytes);
  const Index shift = shifts_ ? past_line / tile_loops_[0].axis.destination_stride : 0, last = task.end_tile;
  Index i = task.first_tile;
  Odometer odometer(tile_loops_, i, shift);
  const auto find_next = [&] {
    for (; odometer.repeats(); ++i) odometer.advance();
    return odometer.offsets();
  };
  for (Offsets next = find_next(); i < last && !task.is_cancelled() && !is_refused();) {
    const Offsets tile = next;
    const Factors factors = task.factors + Odometer(factor_loops_, i, shift).offsets();
    odometer.advance();
    ++i;
    next = find_next();
    pipeline.prefetch = {source + next.source,
                         is_nontemporal_ ? nullptr : destination + next.destination,
                         lines_.data(),
                         lines_.data() + (task.is_cold && i < last ? line_count_ : 0),
                         pace_,
                         fits_level_1_};

    for (const PlacedMicrotile& microtile : microtiles_) {
      const Byte* from = source + tile.source + microtile.offsets.source;
      Byte* const to = destination + tile.destination + microtile.offsets.destination;
      if (caster_) {
        caster_->cast(from, factors + microtile.factor_offsets, workspace.packed, *casting, workspace, pipeline);
        from = workspace.packed + caster_->buffered_origin();
      } else if (first_pass_) {
        first_pass_->write(from, workspace.packed, pipeline);
        from = workspace.packed;
      } else if (packed.count) {
        kernels_.pack_runs(packed, from, workspace.packed, pipeline);
        from = workspace.packed + packed_origin_;
      }
      if (is_nontemporal_ && kernel_->can_write_nontemporal(to)) {
        drain();
        pipeline.prefetch.pace = nontemporal_pace_;
        kernel_->write_nontemporal(from, to, pipeline);
      } else if (staging_kernel_) {
        staging_kernel_->write(from, making, pipeline);
        drain();
        std::swap(making, made);
        write_back.pace_bytes = staged_pace_bytes_;
        write_back.next_run = staged_runs_.data();
        write_back.end_run = write_back.next_run + staged_runs_.size();
        write_back.staged = made;
        write_back.destination = to;
        write_back.next_slot = microtile.first_slot;
      } else {
        kernel_->write(from, to, pipeline);
      }
    }
  }
  if (is_nontemporal_) {
    drain();
    kernels_.flush(workspace.combining, slot_count_);
  }
  return !is_refused();
}

}  // namespace restride
