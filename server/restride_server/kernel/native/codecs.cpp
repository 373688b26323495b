#include "codecs.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "axes.h"
#include "pool.h"

namespace restride {
namespace {

// Of the values, which are the larger side.
constexpr Index kPieceBytes = 256 << 10;
// Fewer values are computed sooner than their tables are.
constexpr Index kLeastLookedUp = 64 << 10;

// In the order of their enums.
constexpr const char* kEncoderNames[] = {"fp8-block", "fp8-row", "int4", "mxfp4", "mlx4", "mlx8", "q8_0", "q4_0"};
constexpr const char* kElementNames[] = {"e4m3", "e2m1", "int8", "uint", "q8_0", "q4_0"};
constexpr const char* kScaleNames[] = {"float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e8m0fnu"};
constexpr Index kElementBits[] = {8, 4, 8, 0, 8, 4}, kScaleBytes[] = {4, 2, 2, 1, 1};

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

template <std::size_t kCount>
int index_of(const std::string& name, const char* const (&names)[kCount], const char* rule) {
  const auto found = std::find(names, names + kCount, name);
  require(found != names + kCount, rule);
  return int(found - names);
}

DType dtype_of(const Matrix& values, const std::string& name) {
  constexpr const char* kNames[] = {"float32", "bfloat16", "float16"};
  const auto dtype = DType(kFloat32 + index_of(name, kNames, "the values must be float32, bfloat16 or float16"));
  require(values.width_bytes == kFormats[dtype].width_bytes, "the values' array must have their dtype's width");
  // Rows may share their memory, so its size does not bound their number.
  require(values.columns == 0 || values.rows < (Index{1} << 48) / values.columns, "the matrix is too large");
  return dtype;
}

// What a format makes of a matrix.
struct Storage {
  Index block_rows, block_columns, bits;
  Index scale_bytes;  // Zero if the scales lie among the codes.
  std::size_t result_count;
};

Storage storage_of(Encoder encoder, Index group, const Matrix& values) {
  switch (encoder) {
    case kFp8Block:
      return {128, 128, 8, 4, 2};
    case kFp8Row:
      return {1, std::max<Index>(values.columns, 1), 8, values.width_bytes, 2};
    case kInt4:
      require(group > 0 && group <= 4096 && group % 16 == 0, "the group must be a multiple of 16 up to 4096");
      return {1, group, 4, values.width_bytes, 2};
    case kMxfp4:
      return {1, 32, 4, 1, 2};
    case kMlx4:
    case kMlx8:
      require(group == 32 || group == 64 || group == 128, "the group must be 32, 64 or 128");
      return {1, group, encoder == kMlx4 ? 4 : 8, values.width_bytes, 3};
    default:
      return {1, kGgufColumns, encoder == kQ4 ? 4 : 8, 0, 1};
  }
}

// The kernel has one scale for each span, which is the largest power of two that divides the blocks, or one column.
int span_shift_of(Index block_columns, Index columns) {
  const Index span = block_columns >= columns ? kChunkColumns : std::min(block_columns & -block_columns, kChunkColumns);
  return span < kStepColumns ? 0 : __builtin_ctzll(span);
}

// Keeps one of each column's places for each span, and returns the spans' shift. GPTQ's groups are often in order.
int merge_into_spans(std::vector<std::int32_t>& places) {
  const Index columns = places.size();
  Index changes = kChunkColumns;
  for (Index column = 1; column < columns; ++column) changes |= places[column] == places[column - 1] ? 0 : column;
  const int shift = span_shift_of(changes & -changes, columns);
  const Index spans = divide_up(columns, Index{1} << shift);
  for (Index span = 0; span < spans; ++span) places[span] = places[span << shift];
  places.resize(spans);
  return shift;
}

}  // namespace

void CodecBatch::add(const EncodeCall& call) {
  const Matrix& values = call.values;
  const auto encoder = Encoder(index_of(call.encoder, kEncoderNames, "the format is unknown"));
  const DType dtype = dtype_of(values, call.dtype);
  const Storage storage = storage_of(encoder, call.group, values);
  require(encoder == kFp8Block || values.columns % storage.block_columns == 0, "the blocks must divide the columns");
  require(call.results.size() == storage.result_count, "there must be one result for each of the format's tensors");

  const Index blocks = divide_up(values.columns, storage.block_columns);
  Rows results[3] = {};
  for (std::size_t i = 0; i < storage.result_count; ++i) {
    const Index codes_bytes = values.columns * storage.bits / 8 + (storage.scale_bytes ? 0 : 2 * blocks);
    results[i] = {call.results[i].data, i ? blocks * storage.scale_bytes : codes_bytes};
    const Index rows = i ? divide_up(values.rows, storage.block_rows) : values.rows;
    require(call.results[i].size_bytes == rows * results[i].step_bytes, "each result must have its tensor's size");
  }
  const Encoding encoding{encoder,
                          dtype,
                          values.rows,
                          values.columns,
                          storage.block_rows,
                          storage.block_columns,
                          {values.data, values.step_bytes},
                          results[0],
                          results[1],
                          results[2]};
  add_step({encoding}, values, storage.block_rows);
}

void CodecBatch::add(const DecodeCall& call) {
  const Matrix& result = call.result;
  Decoding decoding{};
  decoding.element = Element(index_of(call.element, kElementNames, "the element is unknown"));
  decoding.dtype = dtype_of(result, call.dtype);
  const Index rows = decoding.rows = result.rows, columns = decoding.columns = result.columns;
  const bool is_gguf = decoding.element == Element::kQ8 || decoding.element == Element::kQ4;
  const Index own_bits = kElementBits[int(decoding.element)];
  require(is_gguf || (own_bits ? call.bits == own_bits : call.bits >= 1 && call.bits <= 8),
          "the element cannot have these bits");
  decoding.bits = int(own_bits ? own_bits : call.bits);
  require(call.block_rows > 0 && call.block_columns > 0, "a block must have rows and columns");
  require(call.zero >= INT16_MIN && call.zero <= INT16_MAX, "the zero must fit 16 bits");
  require(std::isfinite(call.factor), "the factor must be finite");
  require(call.scales || !(call.zeros || call.biases || call.groups), "zeros, biases and groups need scales");
  require(!is_gguf || (!call.scales && columns % kGgufColumns == 0),
          "GGUF's blocks must be whole, and have no other scales");
  const Index codes_bytes = divide_up(columns * decoding.bits, 8) + (is_gguf ? columns / kGgufColumns * 2 : 0);
  require(call.codes.rows == rows && call.codes.columns * call.codes.width_bytes >= codes_bytes,
          "the codes must cover the result");
  decoding.codes = {call.codes.data, call.codes.step_bytes};
  decoding.result = {result.data, result.step_bytes};
  decoding.factor = call.factor;
  decoding.zero = decoding.element == Element::kQ4 ? 8 : is_gguf ? 0 : call.zero;
  decoding.block_rows = std::min(call.block_rows, std::max<Index>(rows, 1));
  const Index block_columns = std::min(call.scales ? call.block_columns : columns, columns);
  decoding.span_shift = is_gguf ? __builtin_ctzll(kGgufColumns) : span_shift_of(block_columns, columns);

  Step step{};
  if (call.scales && rows && columns) {
    decoding.scale_type = ScaleType(index_of(call.scale_dtype, kScaleNames, "the scales' dtype is unknown"));
    Index blocks = divide_up(columns, block_columns);
    require(blocks <= INT32_MAX, "the matrix is too large");
    if (call.groups) {
      require(call.groups->rows == 1 && call.groups->columns == columns && call.groups->width_bytes == 4,
              "the groups must be one int32 for each column");
      // They are copied, because another process may change them after the check.
      step.places.resize(columns);
      std::memcpy(step.places.data(), call.groups->data, columns * sizeof(std::int32_t));
      const auto [least, most] = std::minmax_element(step.places.begin(), step.places.end());
      require(*least >= 0, "a group cannot be negative");
      blocks = Index{*most} + 1;
      decoding.span_shift = merge_into_spans(step.places);
    } else if (const Index span = Index{1} << decoding.span_shift; span != block_columns) {
      for (Index column = 0; column < columns; column += span) step.places.push_back(column / block_columns);
    }
    const auto grid = [&](const std::optional<Matrix>& matrix, Index width_bytes) -> Rows {
      if (!matrix) return {};
      require(matrix->width_bytes == width_bytes,
              "the arrays of scales, zeros and biases must have their dtypes' widths");
      require(matrix->rows >= divide_up(rows, decoding.block_rows) && matrix->columns >= blocks,
              "the scales, zeros and biases must cover every block and group");
      return {matrix->data, matrix->step_bytes};
    };
    const Index scale_bytes = kScaleBytes[int(decoding.scale_type)];
    decoding.scales = grid(call.scales, scale_bytes);
    decoding.biases = grid(call.biases, scale_bytes);
    decoding.zeros = grid(call.zeros, 2);
    decoding.places = step.places.empty() ? nullptr : step.places.data();
    const bool is_scaled_only = decoding.span_shift && !decoding.places && !call.zero && !call.zeros && !call.biases;
    if (decoding.element == Element::kE2M1 && is_scaled_only && scale_bytes == 1 && result.width_bytes == 2 &&
        rows * columns >= kLeastLookedUp && machine_.codec_kernels.fill_tables) {
      step.tables.resize(kTableCount);
      machine_.codec_kernels.fill_tables(decoding, step.tables.data());
      decoding.tables = step.tables.data();
    }
  }
  // Only whole lines gain, so rows start on lines, or else follow each other in whole steps.
  const auto address = reinterpret_cast<std::uintptr_t>(result.data);
  const bool is_one_run = result.step_bytes == columns * result.width_bytes && columns % kStepColumns == 0;
  const bool is_aligned = (address | result.step_bytes) % (is_one_run ? kLaneBytes : kLineBytes) == 0;
  decoding.is_nontemporal = is_aligned && !machine_.prefers_cached_runs() &&
                            machine_.may_bypass_cache(rows * columns * result.width_bytes, kNonTemporalBytes);
  step.call = decoding;
  add_step(std::move(step), result, 1);
}

void CodecBatch::add_step(Step step, const Matrix& values, Index least_rows) {
  if (const Index row_bytes = values.columns * values.width_bytes) {
    const Index rows = round_up(divide_up(kPieceBytes, row_bytes), least_rows);
    for (Index row = 0; row < values.rows; row += rows) {
      pieces_.push_back({Index(steps_.size()), row, std::min(row + rows, values.rows)});
    }
    work_bytes_ += values.rows * row_bytes;
  }
  steps_.push_back(std::move(step));
}

std::vector<Faults> CodecBatch::run(const CancelFlag& cancel) const {
  std::vector<std::atomic<Faults>> faults(steps_.size());
  std::atomic<std::size_t> taken{0};
  const auto take_piece = [&] {
    const std::size_t index = taken++;
    if (index >= pieces_.size() || cancel) return false;
    const auto [step, begin, end] = pieces_[index];
    const auto& call = steps_[step].call;
    const CodecKernels& kernels = machine_.codec_kernels;
    const Faults found = call.index() == 0 ? kernels.encode(std::get<Encoding>(call), begin, end)
                                           : kernels.decode(std::get<Decoding>(call), begin, end);
    if (found) faults[step] |= found;
    return true;
  };
  if (const int thread_limit = work_bytes_ < 2 * kPieceBytes ? 1 : thread_count(); thread_limit > 1) {
    share_work(thread_limit, int(std::min<Index>(thread_limit, work_bytes_ / kPieceBytes)) - 1, take_piece);
  } else {
    while (take_piece()) continue;
  }
  return {faults.begin(), faults.end()};
}

}  // namespace restride
