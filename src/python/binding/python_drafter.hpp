#pragma once

#include "dspark/drafter.hpp"
#include "python/binding/binding.hpp"

namespace dspark::python {

/// Holds the GIL while it lives. A thread that Python did not start keeps its thread state from one of these to the
/// next: making one takes microseconds, and dropping it would drop the drafter's thread-local values.
class Gil {
 public:
  Gil();
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;
  ~Gil() { PyGILState_Release(before_); }

  /// Whether this is such a thread, and so a worker's data thread.
  static bool on_foreign_thread();

 private:
  PyGILState_STATE before_;
};

/// As Python would print the exception. Needs the GIL.
std::string traceback_of(nb::handle error);

/// Calls a `dsparkd._hosted.Hosted`, taking the GIL for each call. Making and destroying one needs the GIL.
class PythonDrafter final : public Drafter {
 public:
  explicit PythonDrafter(nb::object hosted);

  [[nodiscard]] Spec spec() const override { return spec_; }
  [[nodiscard]] bool accepts_smaller_window() const override { return accepts_smaller_window_; }
  [[nodiscard]] bool reads_step_ids() const override { return reads_step_ids_; }
  [[nodiscard]] Projection row_projection() const override { return projection_; }
  /// Lets Python's own exception through, for whoever is starting the worker.
  void prepare(const Arena& arena) override;
  void begin_session(std::uint32_t max_model_len, Mode mode) override;
  void reset(std::uint32_t slot) override;
  void step(const Batch& batch) override;
  [[nodiscard]] bool healthy() override;
  [[nodiscard]] std::string stats() override;

 private:
  nb::object hosted_;
  nb::object step_;
  Spec spec_;
  bool accepts_smaller_window_;
  bool reads_step_ids_;
  const std::byte* arena_start_ = nullptr;
  /// The arrays that Python writes to are Python's own, so that keeping one is harmless.
  Results results_;
  /// Of arrays that `hosted_` keeps.
  Projection projection_;
};

}  // namespace dspark::python
