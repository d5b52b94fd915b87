#pragma once

#include "drafter/child/supervisor.hpp"
#include "dspark/restartable.hpp"

namespace dspark::child {

/// A drafter in another process, as the data thread sees it. While that process restarts, its incarnation is 0.
class ChildDrafter final : public Drafter, private Restartable {
 public:
  explicit ChildDrafter(ChildOptions options) : supervisor_(std::move(options)) {}

  Supervisor& supervisor() { return supervisor_; }

  [[nodiscard]] Spec spec() const override { return instance_ ? instance_->spec : supervisor_.first_offer().spec; }
  [[nodiscard]] bool accepts_smaller_window() const override {
    return supervisor_.first_offer().accepts_smaller_window;
  }
  [[nodiscard]] bool reads_step_ids() const override { return instance_ && instance_->reads_step_ids; }
  [[nodiscard]] Projection row_projection() const override;
  void prepare(const Arena& arena) override;
  void begin_session(std::uint32_t max_model_len, Mode mode) override;
  /// Travels with the next call.
  void reset(std::uint32_t slot) override { reset_slots_.insert(slot); }
  void step(const Batch& batch) override;
  /// Always true: a child that says otherwise is replaced.
  [[nodiscard]] bool healthy() override;
  [[nodiscard]] std::string stats() override;
  [[nodiscard]] Restartable* restartable() override { return this; }

 private:
  [[nodiscard]] std::uint64_t incarnation() override;
  [[nodiscard]] bool is_ready() override { return supervisor_.is_ready(); }
  [[nodiscard]] std::string permanent_failure() override { return supervisor_.permanent_failure(); }
  [[nodiscard]] std::uint64_t restart_count() const override { return supervisor_.restart_count(); }
  [[nodiscard]] bool has_restarted() const override { return instance_->number != supervisor_.latest_number(); }
  /// Has the child killed, and waits for that, since the reply lets the next request overwrite its rows.
  void restart(const char* reason) override;

  /// False if the call failed. The supervisor logs why.
  bool call(Op op);
  /// False if the child exits or outlasts the step timeout.
  [[nodiscard]] bool await_answer() const;

  Supervisor supervisor_;
  Bytes arena_;
  std::shared_ptr<Instance> instance_;
  Call call_{};
  protocol::SlotSet reset_slots_;
  std::uint64_t call_count_ = 0;
};

}  // namespace dspark::child
