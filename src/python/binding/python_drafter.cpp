#include "python/binding/python_drafter.hpp"

#include "protocol/draft_table.hpp"

namespace dspark::python {
namespace {

/// A reference to this thread's state, which keeps it alive until the thread ends.
class KeptThreadState {
 public:
  KeptThreadState() = default;
  KeptThreadState(const KeptThreadState&) = delete;
  KeptThreadState& operator=(const KeptThreadState&) = delete;
  ~KeptThreadState() {
    if (state_ == nullptr) return;
    PyEval_RestoreThread(state_);
    PyGILState_Release(PyGILState_UNLOCKED);
  }

  void make() {
    PyGILState_Ensure();
    state_ = PyEval_SaveThread();
  }
  [[nodiscard]] bool made() const { return state_ != nullptr; }

 private:
  PyThreadState* state_ = nullptr;
};

thread_local KeptThreadState kept_state;

/// The worker logs and drops an exception without the GIL, so it gets the text alone.
template <typename Call>
auto with_gil(Call call) {
  const Gil held;
  try {
    return call();
  } catch (const nb::python_error& error) {
    throw std::runtime_error(traceback_of(error.value()));
  }
}

template <typename T>
std::span<T> array_named(nb::handle hosted, const char* name) {
  return span_of(nb::cast<Array<T>>(hosted.attr("results").attr(name), false));
}

/// As much of `whole` as `like` has.
Results cut_like(const Results& whole, const Results& like) {
  return {whole.ids.first(like.ids.size()),
          whole.confidences.first(like.confidences.size()),
          whole.margins.first(like.margins.size()),
          whole.support.first(like.support.size()),
          whole.q.first(like.q.size()),
          whole.failed.first(like.failed.size())};
}

}  // namespace

Gil::Gil() {
  if (PyGILState_GetThisThreadState() == nullptr) kept_state.make();
  before_ = PyGILState_Ensure();
}

bool Gil::on_foreign_thread() { return kept_state.made(); }

std::string traceback_of(nb::handle error) try {
  return nb::cast<std::string>(nb::module_::import_("dsparkd._hosted").attr("traceback_of")(error));
} catch (const nb::python_error&) {
  return "an exception that cannot be printed";
}

PythonDrafter::PythonDrafter(nb::object hosted)
    : hosted_(std::move(hosted)),
      step_(hosted_.attr("step")),
      spec_(spec_of(hosted_.attr("spec_json"))),
      accepts_smaller_window_(nb::bool_(hosted_.attr("drafter").attr("accepts_smaller_window"))),
      reads_step_ids_(nb::bool_(hosted_.attr("drafter").attr("reads_step_ids"))) {
  // Only now is the geometry known to be one whose arrays are of a sane size.
  hosted_.attr("make_results")();
  results_ = {array_named<std::int32_t>(hosted_, "ids"), array_named<float>(hosted_, "confidences"),
              array_named<float>(hosted_, "margins"),    array_named<std::int32_t>(hosted_, "support"),
              array_named<float>(hosted_, "q"),          array_named<std::uint8_t>(hosted_, "failed")};
  if (const nb::object given = hosted_.attr("projection"); !given.is_none()) {
    projection_ = {nb::cast<float>(given.attr("epsilon")),
                   span_of(nb::cast<Array<const float>>(given.attr("norm"), false)),
                   span_of(nb::cast<Array<const std::uint16_t>>(given.attr("matrix"), false))};
  }
}

void PythonDrafter::prepare(const Arena& arena) {
  const Gil held;
  arena_start_ = arena.bytes.data();
  const nb::capsule owner(new Arena(arena), [](void* share) noexcept { delete static_cast<Arena*>(share); });
  hosted_.attr("prepare")(nb::ndarray<nb::numpy, std::uint8_t>(arena.bytes.data(), {arena.bytes.size()}, owner));
}

void PythonDrafter::begin_session(std::uint32_t max_model_len, Mode mode) {
  with_gil([&] { hosted_.attr("drafter").attr("begin_session")(max_model_len, mode == Mode::sampled); });
}

void PythonDrafter::reset(std::uint32_t slot) {
  with_gil([&] { hosted_.attr("drafter").attr("reset")(slot); });
}

void PythonDrafter::step(const Batch& batch) {
  const Results theirs = cut_like(results_, batch.results);
  protocol::clear(theirs);
  with_gil([&] {
    nb::list entries;
    for (const Entry& entry : batch.entries) entries.append(nb::cast(entry, nb::rv_policy::copy));
    const RowFormat& format = batch.format;
    step_(batch.step_id, batch.want_margins, entries, batch.rows.data() - arena_start_, batch.rows.size(),
          format.states_bytes, format.row_bytes());
  });
  protocol::copy(theirs, batch.results);
}

bool PythonDrafter::healthy() {
  return with_gil([&] { return static_cast<bool>(nb::bool_(hosted_.attr("drafter").attr("healthy")())); });
}

std::string PythonDrafter::stats() {
  return with_gil([&] { return nb::cast<std::string>(hosted_.attr("stats_json")()); });
}

void bind_drafter(nb::module_& module) {
  nb::class_<Entry>(module, "Entry", "One request's part of a step.")
      .def_ro("slot", &Entry::slot)
      .def_ro("first_row", &Entry::first_row)
      .def_ro("row_count", &Entry::row_count)
      .def_ro("first_pos", &Entry::first_pos)
      .def_prop_ro("begin", [](const Entry& entry) { return entry.range.begin; })
      .def_prop_ro("end", [](const Entry& entry) { return entry.range.end; })
      .def_ro("anchor_token", &Entry::anchor_token)
      .def_ro("anchor_pos", &Entry::anchor_pos)
      .def_ro("wanted", &Entry::wanted)
      .def_prop_ro("sample", [](const Entry& entry) { return entry.sample != 0; })
      .def_ro("sampling_key", &Entry::sampling_key)
      .def_ro("step_id", &Entry::step_id)
      .def("__repr__", [](const Entry& entry) {
        return fmt::format("<Entry: slot {}, {} rows from {}, range [{}, {}), token {} at {}, {} wanted>", entry.slot,
                           entry.row_count, entry.first_pos, entry.range.begin, entry.range.end, entry.anchor_token,
                           entry.anchor_pos, entry.wanted);
      });
}

}  // namespace dspark::python
