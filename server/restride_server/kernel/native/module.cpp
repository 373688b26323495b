// The Python face of the executor. _native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <stdexcept>

#include "call_cache.h"
#include "codecs.h"
#include "machine.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace restride {
namespace {

// The items of any sequence, which stay alive while this does.
class Items {
 public:
  explicit Items(nb::handle sequence) : tuple_(nb::borrow(sequence)) {
    if (!PyTuple_Check(sequence.ptr())) tuple_ = nb::steal(PySequence_Tuple(sequence.ptr()));
    if (!tuple_) throw nb::python_error();
  }
  Items(nb::handle sequence, Index expected_size, const char* complaint) : Items(sequence) {
    if (size() != expected_size) throw std::invalid_argument(complaint);
  }
  Index size() const { return PyTuple_GET_SIZE(tuple_.ptr()); }
  nb::handle operator[](Index i) const { return PyTuple_GET_ITEM(tuple_.ptr(), i); }

 private:
  nb::object tuple_;
};

Index to_index(nb::handle number) {
  int overflow = 0;
  const Index value = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (overflow) throw std::invalid_argument("a number in the plan does not fit in 64 bits");
  if (value == -1 && PyErr_Occurred()) throw nb::python_error();
  return value;
}

// Looks among the first `count` dtypes.
DType dtype_named(const std::string& name, int count) {
  for (int i = 0; i < count; ++i) {
    if (name == kFormats[i].name) return DType(i);
  }
  throw std::invalid_argument("a cast cannot " + std::string(count == kTargetCount ? "write " : "read ") + name);
}

Overflow overflow_named(const std::string& name) {
  if (name == "refuse") return Overflow::kRefuse;
  if (name == "saturate") return Overflow::kSaturate;
  if (name == "ieee") return Overflow::kIeee;
  throw std::invalid_argument("a cast's overflow is refuse, saturate or ieee");
}

// Turns the tuples of plan.py into native copies.
class PlanReader {
 public:
  // The result is valid until the next call.
  const Copy& read(nb::handle copy) {
    const Items fields(copy, 5, "a plan holds only Copy tuples"), shape(fields[1]);
    copy_.width_bytes = to_index(fields[0]);
    copy_.axes.resize(shape.size());
    for (Index i = 0; i < shape.size(); ++i) copy_.axes[i].size = to_index(shape[i]);
    copy_.source = read_view(fields[2], &Axis::source_stride);
    copy_.destination = read_view(fields[3], &Axis::destination_stride);
    if (copy_.source.kind == BufferKind::kOutput) throw std::invalid_argument("a copy reads an output");
    if (copy_.destination.kind == BufferKind::kInput || copy_.destination.kind == BufferKind::kConstant) {
      throw std::invalid_argument("a copy writes an input or a constant");
    }
    read_cast(fields[4]);
    return copy_;
  }

 private:
  void read_cast(nb::handle cast) {
    copy_.cast.reset();
    if (cast.is_none()) return;
    const Items fields(cast, 6, "a copy's cast is a Cast");
    copy_.scale = read_factors(fields[3], scale_data_);
    copy_.shift = read_factors(fields[4], shift_data_);
    copy_.cast = {dtype_named(nb::str(fields[0]).c_str(), kSourceCount),
                  dtype_named(nb::str(fields[1]).c_str(), kTargetCount), overflow_named(nb::str(fields[2]).c_str()),
                  copy_.scale || copy_.shift};
  }

  std::optional<FactorView> read_factors(nb::handle view, nb::bytes& data) {
    if (view.is_none()) return {};
    const Items fields(view, 3, "a scale or a shift is a View");
    if (!fields[0].type().is(constant_)) throw nb::type_error("a scale or a shift lies in a Constant");
    const Items strides(fields[2], Index(copy_.axes.size()), "a view needs one stride for each axis");
    data = nb::bytes(nb::getattr(fields[0], "data"));
    FactorView factors{{data.c_str(), data.size()}, to_index(fields[1]), {}};
    for (Index i = 0; i < strides.size(); ++i) factors.strides_bytes.push_back(to_index(strides[i]));
    return factors;
  }

  Origin read_view(nb::handle view, Index Axis::* stride) {
    const Items fields(view, 3, "each side of a copy is a View");
    const Items strides(fields[2], Index(copy_.axes.size()), "a view needs one stride for each axis");
    for (Index i = 0; i < strides.size(); ++i) copy_.axes[i].*stride = to_index(strides[i]);
    const nb::handle buffer = fields[0], type = buffer.type();
    const Index offset_bytes = to_index(fields[1]);
    if (type.is(input_)) return {BufferKind::kInput, to_index(nb::getattr(buffer, index_)), offset_bytes};
    if (type.is(output_)) return {BufferKind::kOutput, to_index(nb::getattr(buffer, index_)), offset_bytes};
    if (type.is(scratch_)) return {BufferKind::kScratch, 0, offset_bytes};
    if (!type.is(constant_)) throw nb::type_error("a view's buffer is an Input, an Output, Scratch or a Constant");
    data_ = nb::bytes(nb::getattr(buffer, "data"));
    copy_.constant = {data_.c_str(), data_.size()};
    return {BufferKind::kConstant, 0, offset_bytes};
  }

  nb::object module_ = nb::module_::import_("restride_server.kernel.plan");
  nb::object input_ = module_.attr("Input"), output_ = module_.attr("Output");
  nb::object scratch_ = module_.attr("Scratch"), constant_ = module_.attr("Constant");
  nb::object index_ = nb::steal(PyUnicode_InternFromString("index"));
  nb::bytes data_, scale_data_, shift_data_;
  Copy copy_;
};

Span span_of(const Py_buffer& view) {
  Byte* lowest = static_cast<Byte*>(view.buf);
  if (view.len == 0 || !view.strides) return {lowest, view.len};
  Index size_bytes = view.itemsize;
  for (int axis = 0; axis < view.ndim; ++axis) {
    const Index travel = (view.shape[axis] - 1) * view.strides[axis];
    if (travel < 0) lowest += travel;
    size_bytes += travel < 0 ? -travel : travel;
  }
  return {lowest, size_bytes};
}

// Keeps objects' memory in place. No format is asked for, since NumPy has none for the types of ml_dtypes.
class HeldBuffers {
 public:
  explicit HeldBuffers(Index capacity) { views_.reserve(capacity); }
  HeldBuffers(const HeldBuffers&) = delete;
  ~HeldBuffers() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  Span hold(nb::handle object, int flags) {
    // A view may point into itself, so it is filled in where it stays.
    if (PyObject_GetBuffer(object.ptr(), &views_.emplace_back(), PyBUF_STRIDES | flags) != 0) {
      views_.pop_back();
      throw nb::python_error();
    }
    return span_of(views_.back());
  }

  // One axis is one row.
  Matrix hold_matrix(nb::handle object, int flags) {
    hold(object, flags);
    const Py_buffer& view = views_.back();
    const int last = view.ndim - 1;
    if (last < 0 || last > 1 || (view.len && view.shape[last] > 1 && view.strides[last] != view.itemsize)) {
      throw std::invalid_argument("a matrix must have rows that each lie in one run");
    }
    return {static_cast<Byte*>(view.buf), last ? view.shape[0] : 1, view.shape[last], view.itemsize,
            last ? view.strides[0] : 0};
  }

  std::vector<Span> hold_all(const Items& objects, int flags) {
    std::vector<Span> spans(objects.size());
    for (Index i = 0; i < objects.size(); ++i) spans[i] = hold(objects[i], flags);
    return spans;
  }

 private:
  std::vector<Py_buffer> views_;
};

struct PythonProgram {
  explicit PythonProgram(nb::handle plan_) : plan(nb::borrow(plan_)) {
    PlanReader reader;
    const Items copies(plan);
    for (Index i = 0; i < copies.size(); ++i) program.add(reader.read(copies[i]));
  }

  void run(nb::handle input_objects, nb::handle output_objects, const CancelFlag* cancel) const {
    const Items input_items(input_objects), output_items(output_objects);
    HeldBuffers held(input_items.size() + output_items.size());
    const std::vector<Span> inputs = held.hold_all(input_items, 0);
    const std::vector<Span> outputs = held.hold_all(output_items, PyBUF_WRITABLE);
    static const CancelFlag never_set{false};
    std::optional<nb::gil_scoped_release> released;
    if (program.work_bytes() > kKeepsGilBytes) released.emplace();
    program.run(inputs, outputs, cancel ? *cancel : never_set);
  }

  nb::object plan;
  Program program;
};

std::string name_of(nb::handle name) { return nb::str(name).c_str(); }

void add_encoding(nb::handle call, HeldBuffers& held, CodecBatch& batch) {
  const Items fields(call, 5, "an encoding has 5 fields"), results(fields[4]);
  if (results.size() > 3) throw std::invalid_argument("no format has more than three results");
  batch.add(EncodeCall{name_of(fields[0]), name_of(fields[2]), to_index(fields[1]), held.hold_matrix(fields[3], 0),
                       held.hold_all(results, PyBUF_WRITABLE | PyBUF_C_CONTIGUOUS)});
}

void add_decoding(nb::handle call, HeldBuffers& held, CodecBatch& batch) {
  const Items fields(call, 13, "a decoding has 13 fields"), block(fields[5], 2, "a block has rows and columns");
  const auto optional = [&](nb::handle array) {
    return array.is_none() ? std::optional<Matrix>() : held.hold_matrix(array, 0);
  };
  batch.add(DecodeCall{name_of(fields[0]), name_of(fields[3]), name_of(fields[6]), to_index(fields[1]),
                       to_index(block[0]), to_index(block[1]), to_index(fields[9]), float(nb::cast<double>(fields[8])),
                       held.hold_matrix(fields[2], 0), held.hold_matrix(fields[4], PyBUF_WRITABLE), optional(fields[7]),
                       optional(fields[10]), optional(fields[11]), optional(fields[12])});
}

template <auto kAdd>
nb::list run_codecs(nb::handle call_objects, const CancelFlag* cancel) {
  constexpr Index kMostArrays = 6;
  const Items calls(call_objects);
  HeldBuffers held(kMostArrays * calls.size());
  CodecBatch batch;
  for (Index i = 0; i < calls.size(); ++i) kAdd(calls[i], held, batch);
  static const CancelFlag never_set{false};
  std::optional<nb::gil_scoped_release> released;
  if (batch.work_bytes() > kKeepsGilBytes) released.emplace();
  const std::vector<Faults> faults = batch.run(cancel ? *cancel : never_set);
  released.reset();
  nb::list found;
  for (const Faults of_call : faults) found.append(of_call);
  return found;
}

std::uintptr_t bytes_to_boundary(nb::handle buffer, std::uintptr_t alignment_bytes) {
  HeldBuffers held(1);
  return -reinterpret_cast<std::uintptr_t>(held.hold(buffer, 0).data) & (alignment_bytes - 1);
}

nb::tuple blank_bytes(Index size_bytes) {
  if (size_bytes < 1) throw std::invalid_argument("blank bytes need a size");  // Python shares the empty ones.
  const nb::object bytes = nb::steal(PyBytes_FromStringAndSize(nullptr, size_bytes));
  if (!bytes) throw nb::python_error();
  const nb::ndarray<nb::numpy, Byte> array(PyBytes_AS_STRING(bytes.ptr()), {std::size_t(size_bytes)}, bytes);
  return nb::make_tuple(bytes, array);
}

void raise_in_python(const std::exception_ptr& thrown, void* overflow_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const CastOverflow& overflow) {
    PyErr_SetObject(static_cast<PyObject*>(overflow_type), nb::int_(overflow.copy_index).ptr());
  }
}

}  // namespace
}  // namespace restride

NB_MODULE(_native, module) {
  using namespace restride;
  // Callers keep programs in caches that outlive the module.
  nb::set_leak_warnings(false);

  PyObject* const overflow_type =
      PyErr_NewException("restride_server.kernel._native.CastOverflow", PyExc_OverflowError, nullptr);
  module.attr("CastOverflow") = nb::handle(overflow_type);
  nb::register_exception_translator(raise_in_python, overflow_type);

  nb::class_<CancelFlag>(module, "CancelFlag")
      .def("__init__", [](CancelFlag* flag) { new (flag) CancelFlag(false); })
      .def("set", [](CancelFlag& flag) { flag = true; })
      .def("is_set", [](const CancelFlag& flag) { return flag.load(); });

  nb::class_<PythonProgram>(module, "Program")
      .def(nb::init<nb::handle>(), "plan"_a)
      .def_ro("plan", &PythonProgram::plan)
      .def_prop_ro("scratch_bytes", [](const PythonProgram& self) { return self.program.scratch_bytes(); })
      .def("run", &PythonProgram::run, "inputs"_a, "outputs"_a, "cancel"_a = nb::none());

  define_call_cache(module, [](nb::handle self) -> const Program& { return nb::cast<PythonProgram&>(self).program; });

  module.def("encode", &run_codecs<add_encoding>, "calls"_a, "cancel"_a = nb::none());
  module.def("decode", &run_codecs<add_decoding>, "calls"_a, "cancel"_a = nb::none());
  module.attr("NOT_FINITE") = kNotFinite;

  module.attr("NONTEMPORAL_BYTES") = kNonTemporalBytes;
  module.def("kernel_path", [] { return this_machine().kernels.name; });
  module.def("thread_count", &thread_count);
  module.def("cgroup_cpus", &cgroup_cpus);
  module.def("blank_bytes", &blank_bytes);
  module.def("bytes_to_boundary", &bytes_to_boundary);
}
