// The Python module. Arrays arrive by the buffer protocol, and the work is done without the GIL.
// vadfast/engine/imputer.py says what each call does.
#include <pybind11/pybind11.h>

#include "engine/completion.h"
#include "engine/tiles.h"

namespace vadfast::engine {
namespace {

namespace py = pybind11;

// From nested dicts and lists of arrays, numbers and text. None is left out of a dict.
Record read_record(py::handle object) {
  Record record;
  if (py::isinstance<py::dict>(object)) {
    for (const auto& [name, item] : object.cast<py::dict>())
      if (!item.is_none())
        record.names.push_back(name.cast<std::string>()), record.items.push_back(read_record(item));
  } else if (py::isinstance<py::list>(object)) {
    for (const py::handle item : object) record.items.push_back(read_record(item));
  } else if (py::isinstance<py::str>(object)) {
    record.text = object.cast<std::string>();
  } else if (py::isinstance<py::float_>(object) || py::isinstance<py::int_>(object)) {
    record.number = object.cast<double>();
  } else {
    const py::buffer_info array = object.cast<py::buffer>().request();
    if (!PyBuffer_IsContiguous(array.view(), 'C'))
      throw py::type_error("the engine's record needs contiguous arrays");
    record.data = array.ptr, record.size = array.size, record.bytes = int(array.itemsize);
    record.is_float = array.format.find_first_of("efd") != std::string::npos;
  }
  return record;
}

// The last two axes of an array. With three, it is the matrix at `index`. A size of -1 may be any.
template <class T>
Strided<T> matrix(const py::buffer_info& array, int64_t rows, int64_t width, int64_t index = 0) {
  const auto last = size_t(array.ndim - 1);
  constexpr int64_t kSize = sizeof(T);
  if (array.ndim < 2 || array.itemsize != kSize || (rows >= 0 && array.shape[last - 1] != rows) ||
      (width >= 0 && array.shape[last] != width) || (index && index >= array.shape[0]))
    throw py::value_error("the engine was given an array of the wrong shape or type");
  return {static_cast<T*>(array.ptr) + index * (array.strides[0] / kSize), array.shape[last - 1],
          array.shape[last], array.strides[last - 1] / kSize, array.strides[last] / kSize};
}

template <class T>
Strided<T> matrix(const py::buffer& array, int64_t rows, int64_t width, int64_t index = 0) {
  return matrix<T>(array.request(!std::is_const_v<T>), rows, width, index);
}

template <class T>
std::vector<Strided<T>> matrices(const py::buffer& array, int64_t count, int64_t rows, int64_t width) {
  std::vector<Strided<T>> each;
  for (int64_t index = 0; index < count; ++index) each.push_back(matrix<T>(array, rows, width, index));
  return each;
}

// `schedule` is the threads, the rows of a tile, and a function that raises if the call is to stop.
template <class Job>
void run(int64_t rows, const py::tuple& schedule, const Job& job) {
  const py::handle stop_if_asked = schedule[2];
  const auto check = [stop_if_asked] {
    const py::gil_scoped_acquire locked;
    if (PyErr_CheckSignals()) throw py::error_already_set();
    stop_if_asked();
  };
  const Schedule own{schedule[0].cast<int>(), std::max<int64_t>(schedule[1].cast<int64_t>(), 1), check};
  const py::gil_scoped_release unlocked;
  for_each_tile(rows, own, job);
}

class Engine {
 public:
  Engine(const py::capsule& kernels, const py::dict& model) : Engine(kernels, model, read_record(model)) {}

  void complete_means(const py::buffer& values, const py::buffer& asked, const py::buffer& result,
                      const py::buffer& broken, const py::tuple& schedule) const {
    const auto in = rows_of(values);
    const auto out = matrix<double>(result, in.rows, in.width);
    const auto flags = matrices<uint8_t>(broken, 2, in.rows, solver_.size());
    const Flags columns = matrix<const uint8_t>(asked, 1, in.width).read({0, 1});
    run(in.rows, schedule, [&](Range part) {
      const Rows rows = in.read(part);
      Completion completion(ensemble_, solver_, rows);
      out.write(part, completion.means(columns[0]));
      flags[0].write(part, completion.excused), flags[1].write(part, completion.unmet);
    });
  }

  void complete_draws(const py::buffer& values, const py::dict& draws, int64_t first_row,
                      const py::buffer& result, const py::buffer& broken, const py::tuple& schedule) const {
    const DrawPlan plan = plan_of(draws);
    const auto in = rows_of(values);
    const auto out = matrices<double>(result, plan.keys.size, in.rows, in.width);
    const auto flags = matrices<uint8_t>(broken, 2, in.rows, solver_.size());
    run(in.rows, schedule, [&](Range part) {
      const Rows rows = in.read(part);
      Completion completion(ensemble_, solver_, rows);
      write_draws(out, part, completion.draws(plan, first_row + part.begin));
      flags[0].write(part, completion.excused), flags[1].write(part, completion.unmet);
    });
  }

  void fill(const py::buffer& values, const py::tuple& schedule) const {
    const std::vector<uint8_t> all(ensemble_.columns.count, 1);
    in_place(values, schedule, [&](Rows& rows) { ensemble_.fill(rows, all.data()); });
  }

  void look_up(const py::buffer& values, const py::tuple& schedule) const {
    in_place(values, schedule, [&](Rows& rows) { ensemble_.lookups.fill(rows); });
  }

  void allow(const py::buffer& values, const py::tuple& schedule) const {
    in_place(values, schedule, [&](Rows& rows) {
      for (int r = 0; r < rows.rows; ++r)
        for (int c = 0; c < rows.width; ++c) rows[r][c] = ensemble_.allowed(c, rows[r][c]);
    });
  }

  void expect(const py::buffer& values, int column, const py::buffer& result,
              const py::tuple& schedule) const {
    const auto in = rows_of(values);
    const int first = ensemble_.columns.starts.at(column), size = ensemble_.columns.size_of(column);
    const auto out = matrix<double>(result, in.rows, size);
    run(in.rows, schedule, [&](Range part) {
      Rows rows = in.read(part);
      Flags wanted(rows.rows, rows.width);
      for (int r = 0; r < rows.rows; ++r) rows[r][column] = kNan, wanted[r][column] = 1;
      const Rows found = ensemble_.expectations(rows, wanted);
      out.for_each_cell(part, [&](int r, int i, double& cell) { cell = found[r][first + i]; });
    });
  }

  void truncated_means(const py::buffer& values, int column, const py::buffer& ends, const py::buffer& shares,
                       const py::buffer& result, const py::tuple& schedule) const {
    const auto in = rows_of(values), limits = matrix<const double>(ends, in.rows, 2);
    const auto quantiles = matrix<const double>(shares, in.rows, -1);
    const auto out = matrix<double>(result, in.rows, 1);
    run(in.rows, schedule, [&](Range part) {
      out.write(part,
                ensemble_.truncated_means(in.read(part), column, limits.read(part), quantiles.read(part)));
    });
  }

  // float32 [rows, size] standard normals, or uniforms.
  void noise(uint64_t key, int64_t first_row, bool is_uniform, const py::buffer& result,
             const py::tuple& schedule) const {
    const auto out = matrix<float>(result, -1, -1);
    run(out.rows, schedule, [&](Range part) {
      std::vector<int64_t> rows(part.end - part.begin);
      std::iota(rows.begin(), rows.end(), first_row + part.begin);
      Grid<float> tile = ops_.normals(key, rows, int(out.width));
      if (is_uniform) std::transform(tile.cells.begin(), tile.cells.end(), tile.cells.begin(), uniform_of);
      out.write(part, tile);
    });
  }

  // `domains` has the arrays of a problem that was set up in Python.
  void draw_within(const py::buffer& values, const py::dict& draws, int64_t first_row,
                   const py::dict& domains, const py::buffer& result, const py::buffer& moved,
                   const py::tuple& schedule) const {
    const DrawPlan plan = plan_of(draws);
    const auto in = rows_of(values);
    const auto out = matrices<double>(result, plan.keys.size, in.rows, in.width);
    const auto flags = matrices<uint8_t>(moved, plan.keys.size, in.rows, in.width);
    const Record r = read_record(domains);
    const Restrictions restrictions{read_places(r, "free"), r.array<uint8_t>("is_informed"),
                                    bool(r.whole("weighs"))};
    const auto ends = matrices<const double>(domains["ends"], 2, in.rows, in.width);
    const auto observed = matrix<const uint8_t>(domains["observed"].cast<py::buffer>(), in.rows, in.width);
    const auto active = matrix<const uint8_t>(domains["active"].cast<py::buffer>(), in.rows, solver_.size());
    run(in.rows, schedule, [&](Range part) {
      const Rows rows = in.read(part);
      std::vector<Problem> problems(rows.rows, Problem(solver_));
      ends[0].for_each_cell(part, [&](int row, int c, double low) { problems[row].ends[c].low = low; });
      ends[1].for_each_cell(part, [&](int row, int c, double high) { problems[row].ends[c].high = high; });
      observed.for_each_cell(part, [&](int row, int c, uint8_t flag) { problems[row].observed[c] = flag; });
      active.for_each_cell(part, [&](int row, int i, uint8_t flag) { problems[row].active[i] = flag; });
      std::vector<Problem*> each;
      for (Problem& problem : problems) each.push_back(&problem);
      const Draws own = plan.for_rows(first_row + part.begin, rows.rows);
      Truncation truncation(solver_, restrictions, each, rows, own);
      write_draws(out, part, ensemble_.draw(rows, own, plan.coefficients, &truncation));
      write_draws(flags, part, truncation.moved);
    });
  }

 private:
  Engine(const py::capsule& kernels, const py::dict& model, const Record& r)
      : arrays_(model),
        ops_{kernels.get_pointer<const Kernels>()},
        ensemble_(r, ops_),
        solver_(r["rules"], ensemble_.columns.numeric) {}

  Strided<const double> rows_of(const py::buffer& values) const {
    return matrix<const double>(values, -1, ensemble_.columns.count);
  }

  DrawPlan plan_of(const py::dict& draws) const {
    DrawPlan plan(read_record(draws));
    if (plan.coefficients.size() != ensemble_.blocks())
      throw py::value_error("each block needs its coefficients");
    return plan;
  }

  template <class Change>
  void in_place(const py::buffer& values, const py::tuple& schedule, const Change& change) const {
    const auto all = matrix<double>(values, -1, ensemble_.columns.count);
    run(all.rows, schedule, [&](Range part) {
      Rows rows = all.read(part);
      change(rows);
      all.write(part, rows);
    });
  }

  template <class T>
  static void write_draws(const std::vector<Strided<T>>& out, Range part, const Grid<T>& cases) {
    for (size_t draw = 0; draw < out.size(); ++draw) out[draw].write(part, cases, int(draw), int(out.size()));
  }

  const py::dict arrays_;  // which the stages point into
  const Ops ops_;
  const Ensemble ensemble_;
  const Solver solver_;
};

}  // namespace
}  // namespace vadfast::engine

PYBIND11_MODULE(_engine, module) {
  using namespace vadfast::engine;
  py::register_exception<Diverged>(module, "Diverged");
  py::class_<Engine>(module, "Engine", py::module_local())
      .def(py::init<const py::capsule&, const py::dict&>())
      .def("complete_means", &Engine::complete_means)
      .def("complete_draws", &Engine::complete_draws)
      .def("fill", &Engine::fill)
      .def("look_up", &Engine::look_up)
      .def("allow", &Engine::allow)
      .def("expect", &Engine::expect)
      .def("truncated_means", &Engine::truncated_means)
      .def("noise", &Engine::noise)
      .def("draw_within", &Engine::draw_within);
}
