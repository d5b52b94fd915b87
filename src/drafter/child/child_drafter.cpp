#include "drafter/child/child_drafter.hpp"

#include "protocol/draft_table.hpp"
#include "protocol/projection.hpp"

namespace dspark::child {
namespace {

using namespace std::chrono_literals;

/// A model that takes longer needs the core more than the worker needs the few microseconds.
constexpr Duration kMaxAnswerSpin = 200us;
/// Sending a signal takes microseconds. This bound keeps the wait within the slack that the watchdog leaves.
constexpr Duration kMaxWaitForExit = 900ms;

}  // namespace

void ChildDrafter::prepare(const Arena& arena) {
  arena_ = arena.bytes;
  supervisor_.attach(arena);
  instance_ = supervisor_.latest();
}

Projection ChildDrafter::row_projection() const {
  if (!instance_ || instance_->projection.empty()) return {};
  return protocol::unpack_projection(instance_->projection, instance_->spec.geometry);
}

std::uint64_t ChildDrafter::incarnation() {
  if (has_restarted()) {
    instance_ = supervisor_.latest();
    call_count_ = 0;
  }
  if (instance_->end_reason == nullptr) return instance_->number;
  supervisor_.keep_loaded();
  return 0;
}

void ChildDrafter::begin_session(std::uint32_t max_model_len, Mode mode) {
  call_.max_model_len = max_model_len;
  call_.mode = mode;
  supervisor_.keep_loaded();
  if (!call(Op::begin_session)) throw std::runtime_error("the child did not take the session");
}

void ChildDrafter::step(const Batch& batch) {
  const Mailbox& mailbox = instance_->mailbox;
  const Results theirs = mailbox.results(batch.entries.size(), call_.mode);
  call_.step_id = batch.step_id;
  call_.rows_offset = static_cast<std::uint64_t>(batch.rows.data() - arena_.data());
  call_.rows_bytes = batch.rows.size();
  call_.entry_count = static_cast<std::uint32_t>(batch.entries.size());
  call_.want_margins = batch.want_margins ? 1 : 0;
  call_.states = static_cast<std::uint32_t>(batch.format.states);
  call_.has_step_ids = instance_->reads_step_ids ? 1 : 0;
  mailbox.write_entries(batch.entries);
  protocol::clear(theirs);
  if (!call(Op::step)) throw std::runtime_error("the child did not complete the step");
  // The worker checks a copy, which the child cannot change afterwards.
  protocol::copy(theirs, batch.results);
  instance_->has_drafted.store(true, std::memory_order_relaxed);
}

bool ChildDrafter::healthy() {
  // A child that failed the call has said so already. One whose results were bad does not know.
  if (instance_->last_call_succeeded) call(Op::health);
  return true;
}

std::string ChildDrafter::stats() {
  if (!call(Op::stats)) return "{}";
  const Layout& layout = instance_->mailbox.layout();
  return {layout.stats.data(), std::min<std::size_t>(layout.answer.stats_bytes, layout.stats.size())};
}

bool ChildDrafter::call(Op op) {
  Instance& instance = *instance_;
  if (instance.end_reason != nullptr) return false;
  const Mailbox& mailbox = instance.mailbox;
  call_.op = op;
  mailbox.layout().call = call_;
  mailbox.set_reset_slots(reset_slots_);
  instance.last_call_succeeded = false;
  mailbox.ring_call(++call_count_);

  if (!await_answer()) {
    restart("it took longer than the step timeout");
    return false;
  }
  const Answer answer = mailbox.layout().answer;
  if (mailbox.layout().answered.count != call_count_ || answer.generation != instance.number ||
      answer.outcome > Outcome::backend_error) {
    restart("it broke the child protocol: its answer does not fit the call");
    return false;
  }
  if (answer.outcome == Outcome::backend_error) restart("it cannot go on");
  if (answer.outcome != Outcome::ok) return false;
  reset_slots_ = {};
  instance.last_call_succeeded = true;
  return true;
}

bool ChildDrafter::await_answer() const {
  const ChildOptions& options = supervisor_.options();
  TimeLimit limit(options.step_timeout, Clock::now());
  for (Duration spin = std::min(options.spin, kMaxAnswerSpin);; spin = {}) {
    if (instance_->mailbox.await_answer(call_count_ - 1, spin, limit.next_look(), instance_->exited.fd())) return true;
    if (is_readable(instance_->exited.fd()) || limit.has_passed(Clock::now())) return false;
  }
}

void ChildDrafter::restart(const char* reason) {
  instance_->end(reason);
  instance_->given_up.signal();
  std::ignore = instance_->exited.wait_until(Clock::now() + kMaxWaitForExit);
}

}  // namespace dspark::child
