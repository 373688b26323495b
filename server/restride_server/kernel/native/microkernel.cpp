#include "microkernel.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <optional>
#include <utility>

namespace restride {
namespace {

bool is_power_of_two(Index value) { return (value & (value - 1)) == 0; }
int floor_log2(Index value) { return 63 - __builtin_clzll(value); }

template <std::size_t kCount>
Kernel for_run(const Kernel (&kernels)[kCount], Index run_bytes) {
  return kernels[std::min<std::size_t>(floor_log2(run_bytes), kCount - 1)];
}

// Moves the axis that continues `group` contiguously on one side from `rest` to it, if there is one.
bool extend(Axes& group, Axes& rest, Index Axis::*stride, Index width_bytes, Offsets& origin) {
  const Index group_bytes = width_bytes * volume(group);
  const auto next =
      std::find_if(rest.begin(), rest.end(), [&](const Axis& axis) { return std::abs(axis.*stride) == group_bytes; });
  if (next == rest.end()) return false;
  if ((*next).*stride < 0) reverse(*next, origin);
  group.push_back(*next);
  rest.erase(next);
  return true;
}

std::vector<Index> offsets_of(const Axes& group, Index Offsets::*side) {
  std::vector<Index> offsets;
  offsets.reserve(volume(group));
  for (const Offsets& both : enumerate(group)) offsets.push_back(both.*side);
  return offsets;
}

// The cost of a block. Its shuffles cost the same at every vector size, and each lane adds a load or a store.
constexpr Index kShuffleCost = 6, kLaneLoadCost = 2, kLaneStoreCost = 3;
constexpr Index kBroadShuffleCost = 8, kBroadLaneLoadCost = 3;     // Two blocks, which share one turn of the loop.
constexpr Index kSquareShuffleCost = 12, kSquareLaneLoadCost = 5;  // Four.

struct Transpose {
  Kernel kernel = nullptr;
  Index block_count = 1, block_columns = 0, cost = std::numeric_limits<Index>::max();
};

// The transpose that does the least work, where a block that overlaps its neighbour costs as much as a whole one.
Transpose cheapest_transpose(const Kernels& kernels, Index side, Index rows, Index columns) {
  Transpose best;
  const auto consider = [&](Kernel kernel, Index block_rows, Index block_columns, Index block_cost) {
    const Index blocks = divide_up(rows, block_rows) * divide_up(columns, block_columns), cost = blocks * block_cost;
    if (rows >= block_rows && columns >= block_columns && cost < best.cost)
      best = {kernel, blocks, block_columns, cost};
  };
  for (Index i = 0; i < kernels.vector_count; ++i) {
    const VectorKernels& vectors = kernels.vectors[i];
    consider(vectors.tall[floor_log2(side) - 1], side * vectors.lanes, side,
             kShuffleCost + kLaneLoadCost * vectors.lanes);
    consider(vectors.wide[floor_log2(side) - 1], side, side * vectors.lanes,
             kShuffleCost + kLaneStoreCost * vectors.lanes);
    if (side <= 4) {
      consider(vectors.broad[floor_log2(side) - 1], side * vectors.lanes, 2 * side,
               kBroadShuffleCost + kBroadLaneLoadCost * vectors.lanes);
      consider(vectors.square[floor_log2(side) - 1], side * vectors.lanes, 4 * side,
               kSquareShuffleCost + kSquareLaneLoadCost * vectors.lanes);
    }
  }
  return best;
}

// A box as sides. Rows are counted by the axes that are contiguous in the destination, and columns by those that are
// so in the source.
struct Sides {
  Axes rows, columns, others;
  Offsets origin;
  Transpose transpose;
};

enum class Favoured { kShorter, kRows, kColumns };

// An axis that could serve both sides goes to `favoured`.
std::optional<Sides> sides_of(const Axes& axes, Offsets origin, Index width, Favoured favoured,
                              const Kernels& kernels) {
  Sides sides{{}, {}, axes, origin, {}};
  Axes &rows = sides.rows, &columns = sides.columns;
  const auto add_rows = [&] { return extend(rows, sides.others, &Axis::destination_stride, width, sides.origin); };
  const auto add_columns = [&] { return extend(columns, sides.others, &Axis::source_stride, width, sides.origin); };
  if (!add_rows() || !add_columns()) return {};
  const auto favours_rows = [&] {
    return favoured == Favoured::kShorter ? volume(rows) < volume(columns) : favoured == Favoured::kRows;
  };
  while (favours_rows() ? add_rows() || add_columns() : add_columns() || add_rows()) {
  }
  sides.transpose = cheapest_transpose(kernels, kLaneBytes / width, volume(rows), volume(columns));
  if (sides.transpose.kernel) sides.transpose.cost *= volume(sides.others);
  return sides;
}

// The kernels with the widest vectors that a plane of this size fills, if any.
const VectorKernels* widest_for(const Kernels& kernels, Index plane_bytes) {
  for (Index i = kernels.vector_count; i-- > 0;) {
    if (plane_bytes >= kernels.vectors[i].lanes * kLaneBytes) return &kernels.vectors[i];
  }
  return nullptr;
}

// The byte shuffles between a piece of whole pixels and the same bytes sorted by channel (see simd/transpose.h).
void make_shuffles(Microtile& microtile, Index channels, Index side, bool deinterleaves) {
  const Index width = microtile.width_bytes, unit_bytes = kLaneBytes / side;
  const Index piece_bytes = channels * unit_bytes, slack = kLaneBytes - piece_bytes;
  std::memset(microtile.shuffles, 0x80, sizeof microtile.shuffles);
  for (Index mixed = 0; mixed < piece_bytes; ++mixed) {
    const Index pixel = mixed / width / channels, channel = mixed / width % channels;
    const Index sorted = channel * unit_bytes + pixel * width + mixed % width;
    if (deinterleaves) {
      microtile.shuffles[0][sorted] = Byte(mixed);
      microtile.shuffles[1][sorted] = Byte(mixed + slack);
    } else {
      microtile.shuffles[0][mixed] = microtile.shuffles[1][mixed + slack] = Byte(sorted);
      if (mixed + slack >= piece_bytes) microtile.shuffles[2][mixed + slack - piece_bytes] = Byte(sorted);
    }
  }
}

// Takes the axis that a move or a fill walks out of `axes`: the first that is long enough to pay for the loop.
Axis take_walk(Axes& axes) {
  constexpr Index kLongEnough = 16;
  if (axes.empty()) return {1, 0, 0};
  const auto best = std::max_element(axes.begin(), axes.end(), [&](const Axis& a, const Axis& b) {
    return std::min(a.size, kLongEnough) < std::min(b.size, kLongEnough);
  });
  const Axis walk = *best;
  axes.erase(best);
  return walk;
}

}  // namespace

Microkernel::Microkernel(Axes axes, const Kernels& kernels) {
  const Offsets origin = simplify(axes);
  microtile_.width_bytes = axes[0].size;
  axes.erase(axes.begin());
  moves_elements_ = !choose_transpose(axes, origin, kernels) && !choose_fill(axes, origin, kernels);
  if (moves_elements_) choose_move(axes, origin, kernels);
  block_count_ *= Index(repeats_.size());
  nontemporal_block_count_ *= Index(repeats_.size());
  microtile_.repeats = repeats_.data();
  microtile_.repeat_count = Index(repeats_.size());
  microtile_.row_offsets = row_offsets_.data();
  microtile_.column_offsets = column_offsets_.data();
}

bool Microkernel::choose_transpose(Axes axes, Offsets origin, const Kernels& kernels) {
  const Index width = microtile_.width_bytes;
  if (width >= kLaneBytes || !is_power_of_two(width)) return false;

  // Even sides are best, unless others fill the blocks better: 8 x 72 needs no overlap, where 64 x 9 does.
  std::optional<Sides> best = sides_of(axes, origin, width, Favoured::kShorter, kernels);
  if (!best) return false;
  if (best->rows.size() + best->columns.size() > 2) {
    for (const Favoured favoured : {Favoured::kColumns, Favoured::kRows}) {
      std::optional<Sides> other = sides_of(axes, origin, width, favoured, kernels);
      if (other->transpose.cost < best->transpose.cost) best = std::move(other);
    }
  }
  const Axes &row_axes = best->rows, &column_axes = best->columns;
  const Index rows = microtile_.rows = volume(row_axes), columns = microtile_.columns = volume(column_axes);
  axes = best->others, origin = best->origin;

  kernel_ = best->transpose.kernel, block_count_ = best->transpose.block_count;
  if (kernel_) {
    reads_whole_lines_ = best->transpose.block_columns * width >= kLineBytes;
    row_offsets_ = offsets_of(row_axes, &Offsets::source);
    column_offsets_ = offsets_of(column_axes, &Offsets::destination);
    repeats_ = enumerate(axes, origin);
    choose_nontemporal_transpose(kernels);
    return true;
  }

  // One side is shorter than a lane. That leaves pixels and planes, if the other side's first axis steps by pixels.
  const bool deinterleaves = columns < rows;
  const Axes& pixel_axes = deinterleaves ? row_axes : column_axes;
  const Index channels = deinterleaves ? columns : rows;
  const Axis pixels = pixel_axes[0];
  const VectorKernels* vectors = widest_for(kernels, pixels.size * width);
  if (!vectors || (deinterleaves ? pixels.source_stride : pixels.destination_stride) != channels * width) return false;

  const int side_log2 = floor_log2(channels - 1) + 1;
  make_shuffles(microtile_, channels, Index{1} << side_log2, deinterleaves);
  if (deinterleaves) {
    kernel_ = vectors->deinterleave[side_log2 - 1];
    microtile_.rows = pixels.size;
    column_offsets_ = offsets_of(column_axes, &Offsets::destination);
  } else {
    kernel_ = vectors->interleave[side_log2 - 1];
    microtile_.columns = pixels.size;
    row_offsets_ = offsets_of(row_axes, &Offsets::source);
  }
  block_count_ = divide_up(pixels.size * width, vectors->lanes * kLaneBytes);
  axes.insert(axes.begin(), pixel_axes.begin() + 1, pixel_axes.end());
  repeats_ = enumerate(axes, origin);
  return true;
}

void Microkernel::choose_nontemporal_transpose(const Kernels& kernels) {
  const Index column_bytes = microtile_.rows * microtile_.width_bytes, side = kLaneBytes / microtile_.width_bytes;
  Index all_offsets = column_bytes;
  for (const Index offset : column_offsets_) all_offsets |= offset;
  for (const Offsets& repeat : repeats_) all_offsets |= repeat.destination;
  // An overlapping block would send its lines to the memory twice.
  if (all_offsets % kLineBytes != 0 || 8 * round_up(microtile_.columns, side) > 9 * microtile_.columns) return;
  nontemporal_kernel_ = kernels.transpose_nontemporal[floor_log2(side) - 1];
  nontemporal_mask_ = kLineBytes - 1;
  nontemporal_block_count_ = column_bytes / kLineBytes * divide_up(microtile_.columns, side);
}

bool Microkernel::choose_fill(Axes axes, Offsets origin, const Kernels& kernels) {
  const Index width = microtile_.width_bytes;
  const bool is_fill = std::all_of(axes.begin(), axes.end(), [](const Axis& axis) { return axis.source_stride == 0; });
  if (width > kLaneBytes || !is_power_of_two(width) || axes.empty()) return false;
  if (axes[0].source_stride != 0 || axes[0].destination_stride != width) return false;
  microtile_.run_bytes = axes[0].size * width;
  // A broadcast needs a new pattern for each run, which only a long run pays for.
  if (!is_fill && microtile_.run_bytes < kLineBytes) return false;

  axes.erase(axes.begin());
  microtile_.walk = is_fill ? take_walk(axes) : Axis{1, 0, 0};
  repeats_ = enumerate(axes, origin);
  kernel_ = for_run(kernels.fill, microtile_.run_bytes);
  return true;
}

void Microkernel::choose_move(Axes axes, Offsets origin, const Kernels& kernels) {
  const Index width = microtile_.run_bytes = microtile_.width_bytes;
  microtile_.walk = take_walk(axes);
  repeats_ = enumerate(axes, origin);
  kernel_ = width <= kLaneBytes && is_power_of_two(width) ? for_run(kernels.move_exactly, width)
                                                          : for_run(kernels.move, width);
  if (width >= kLongRunBytes) nontemporal_kernel_ = kernels.move_nontemporal;
}

}  // namespace restride
