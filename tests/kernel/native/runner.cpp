// The executor without Python, for a processor that is only emulated. Reads the copies that check_arm.py encodes, and
// writes for each whether it overflowed, and its destination. With an argument, it runs one call of a codec after
// another.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>

#include "codecs.h"
#include "program.h"

using namespace restride;

namespace {

void read_exactly(void* to, Index size_bytes) {
  if (size_bytes && std::fread(to, size_bytes, 1, stdin) != 1) std::abort();
}

Index read_number() {
  Index number;
  read_exactly(&number, sizeof number);
  return number;
}

// The view lies in `constant`.
std::optional<FactorView> read_factors(Index rank, std::string& constant) {
  constant.resize(read_number());
  if (constant.empty()) return {};
  FactorView view{constant, 0, std::vector<Index>(rank)};
  read_exactly(view.strides_bytes.data(), rank * sizeof(Index));
  read_exactly(constant.data(), constant.size());
  return view;
}

// The next bytes of the input, in memory that ends at a guard page.
class Guarded {
 public:
  explicit Guarded(Index size_bytes) {
    const Index page_bytes = sysconf(_SC_PAGESIZE), usable_bytes = round_up(size_bytes, page_bytes);
    mapped_bytes_ = usable_bytes + page_bytes;
    mapping_ = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping_ == MAP_FAILED || mprotect(mapping_, usable_bytes, PROT_READ | PROT_WRITE)) std::abort();
    span = {static_cast<Byte*>(mapping_) + usable_bytes - size_bytes, size_bytes};
    read_exactly(span.data, size_bytes);
  }
  ~Guarded() { munmap(mapping_, mapped_bytes_); }

  Span span;

 private:
  void* mapping_;
  Index mapped_bytes_;
};

std::string read_name() {
  std::string name(read_number(), 0);
  read_exactly(name.data(), name.size());
  return name;
}

// Writes each call's faults, and then all its arrays.
void run_codecs() {
  for (int kind; (kind = std::getchar()) != EOF;) {
    std::deque<Guarded> arrays;
    const auto matrix = [&]() -> std::optional<Matrix> {
      const Index rows = read_number(), columns = read_number(), width_bytes = read_number();
      if (!width_bytes) return {};
      return Matrix{arrays.emplace_back(rows * columns * width_bytes).span.data, rows, columns, width_bytes,
                    columns * width_bytes};
    };
    CodecBatch batch;
    if (kind == 'e') {
      EncodeCall call{read_name(), read_name(), read_number(), *matrix(), {}};
      while (matrix()) call.results.push_back(arrays.back().span);
      batch.add(call);
    } else {
      batch.add(DecodeCall{read_name(), read_name(), read_name(), read_number(), read_number(), read_number(),
                           read_number(), std::stof(read_name()), *matrix(), *matrix(), matrix(), matrix(), matrix(),
                           matrix()});
    }
    std::putchar(batch.run(CancelFlag{false})[0]);
    for (const Guarded& array : arrays) std::fwrite(array.span.data, array.span.size_bytes, 1, stdout);
  }
}

}  // namespace

int main(int argument_count, char**) {
  if (argument_count > 1) run_codecs();
  struct {
    Index width_bytes, source_offset, destination_offset, source_bytes, destination_bytes, rank;
  } header;
  while (std::fread(&header, sizeof header, 1, stdin) == 1) {
    Axes axes(header.rank);
    read_exactly(axes.data(), header.rank * sizeof(Axis));
    Copy copy{header.width_bytes,
              axes,
              {BufferKind::kInput, 0, header.source_offset},
              {BufferKind::kOutput, 0, header.destination_offset},
              {}};
    std::string scales, shifts;
    if (read_number()) {
      copy.cast = Cast{DType(read_number()), DType(read_number()), Overflow(read_number()), false};
      copy.scale = read_factors(header.rank, scales);
      copy.shift = read_factors(header.rank, shifts);
      copy.cast->is_affine = copy.scale || copy.shift;
    }
    const Guarded source(header.source_bytes), destination(header.destination_bytes);
    Program program;
    program.add(copy);
    try {
      program.run({source.span}, {destination.span}, CancelFlag{false});
      std::putchar(0);
    } catch (const CastOverflow&) {
      std::putchar(1);
    }
    std::fwrite(destination.span.data, header.destination_bytes, 1, stdout);
  }
}
