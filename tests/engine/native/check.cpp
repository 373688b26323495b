// Holds the executor to an element-by-element loop on random copies, with no Python, so that it runs under sanitizers
// and emulators. Each buffer touches a guard page at one end. Usage: check CASES [SEED]
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "machine.h"
#include "program.h"

using namespace restride;

namespace {

std::mt19937_64 generator;

Index between(Index low, Index high) { return low + Index(generator() % (high - low + 1)); }
bool one_in(Index n) { return between(1, n) == 1; }
Index one_of(std::initializer_list<Index> values) { return values.begin()[between(0, values.size() - 1)]; }

class GuardedBuffer {
 public:
  explicit GuardedBuffer(Index size_bytes) : mapped_bytes_(round_up(size_bytes, kPageBytes) + 2 * kPageBytes) {
    mapping_ = static_cast<Byte*>(mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    Byte *begin = mapping_ + kPageBytes, *end = mapping_ + mapped_bytes_ - kPageBytes;
    if (mapping_ == MAP_FAILED || mprotect(begin, end - begin, PROT_READ | PROT_WRITE)) std::abort();
    std::uint64_t noise = generator();
    for (Byte* at = begin; at < end; at += sizeof noise) {
      noise = (noise ^ noise >> 29) * 6364136223846793005u + 1;
      std::memcpy(at, &noise, sizeof noise);
    }
    pages = {begin, end - begin};
    span = {one_in(3) ? begin : end - size_bytes, size_bytes};
  }
  ~GuardedBuffer() { munmap(mapping_, mapped_bytes_); }

  Span span;   // What the executor is given.
  Span pages;  // All that it could touch without a fault.

 private:
  static inline const Index kPageBytes = sysconf(_SC_PAGESIZE);
  Index mapped_bytes_;
  Byte* mapping_;
};

// Short axes, and sizes around a vector's, are where kernels differ. Powers of two are where tilings do.
std::vector<Axis> random_axes(Index elements) {
  std::vector<Axis> axes(one_of({1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 8}));
  for (std::size_t i = 0; i + 1 < axes.size(); ++i) {
    const Index even_share = std::max<Index>(1, std::pow(double(elements), 1.0 / double(axes.size() - i)));
    const Index size = one_of({between(1, 4), between(2, 17), between(15, 70), Index{1} << between(1, 12),
                               between(even_share, 2 * even_share)});
    axes[i].size = std::min(size, elements);
    elements /= axes[i].size;
  }
  axes.back().size = elements;
  return axes;
}

// Gives one side strides in a random order. Returns the size of its buffer.
Index lay_out(Copy& copy, Index Axis::*stride, Origin& origin) {
  const bool has_gaps = one_in(4), has_reversals = one_in(4);
  const bool is_source = stride == &Axis::source_stride;
  const bool is_fill = is_source && one_in(16), has_broadcasts = is_source && one_in(12);
  std::shuffle(copy.axes.begin(), copy.axes.end(), generator);
  Index step = copy.width_bytes, size_bytes = copy.width_bytes;
  for (Axis& axis : copy.axes) {
    if (has_gaps && one_in(2)) step += one_of({1, copy.width_bytes, std::min<Index>(step / 2, 100)});
    axis.*stride = is_fill || (has_broadcasts && one_in(2)) ? 0 : step;
    if (axis.*stride) step *= axis.size;
    size_bytes += (axis.size - 1) * (axis.*stride);
    if (has_reversals && one_in(2)) {
      origin.offset_bytes += (axis.size - 1) * (axis.*stride);
      axis.*stride = -(axis.*stride);
    }
  }
  return size_bytes;
}

void copy_plainly(const Copy& copy, std::size_t depth, const Byte* source, Byte* destination) {
  if (depth == copy.axes.size()) {
    for (Index i = 0; i < copy.width_bytes; ++i) destination[i] = source[i];
    return;
  }
  const Axis& axis = copy.axes[copy.axes.size() - 1 - depth];
  for (Index i = 0; i < axis.size; ++i) {
    copy_plainly(copy, depth + 1, source + i * axis.source_stride, destination + i * axis.destination_stride);
  }
}

bool passes(Index size_bytes) {
  Copy copy{one_of({1, 1, 1, 2, 2, 4, 4, 8, 16, between(3, 70)}), {}, {BufferKind::kInput, 0, 0},
            {BufferKind::kOutput, 0, 0}, {}};
  copy.axes = random_axes(std::max<Index>(1, size_bytes / copy.width_bytes));
  const GuardedBuffer source(lay_out(copy, &Axis::source_stride, copy.source));
  const GuardedBuffer destination(lay_out(copy, &Axis::destination_stride, copy.destination));

  const Span pages = destination.pages;
  std::vector<Byte> expected(pages.data, pages.data + pages.size_bytes);
  copy_plainly(copy, 0, source.span.data + copy.source.offset_bytes,
               expected.data() + (destination.span.data - pages.data) + copy.destination.offset_bytes);
  Program program;
  program.add(copy);
  program.run({source.span}, {destination.span}, CancelFlag{false});
  if (std::memcmp(expected.data(), pages.data, pages.size_bytes) == 0) return true;

  std::printf("wrong bytes: width %lld, axes (size, source stride, destination stride)", (long long)copy.width_bytes);
  for (const Axis& axis : copy.axes) {
    std::printf(" (%lld, %lld, %lld)", (long long)axis.size, (long long)axis.source_stride,
                (long long)axis.destination_stride);
  }
  std::printf("\n");
  return false;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) return std::puts("usage: check CASES [SEED]"), 2;
  const int cases = std::atoi(argv[1]);
  generator.seed(argc > 2 ? std::atoi(argv[2]) : 0);
  for (int i = 0; i < cases; ++i) {
    // One size for each way through the executor: a single strip, tiles, threads, and streaming.
    const Index most_bytes = i % 50 == 49 ? 14 << 20 : i % 10 == 9 ? 2 << 20 : one_of({256, 4 << 10, 16 << 10, 128 << 10});
    if (!passes(between(most_bytes / 2, most_bytes))) return 1;
  }
  std::printf("%s, %d threads: %d random copies are exact\n", chosen_kernels().name, thread_count(), cases);
}
