#include "drafter/child/child_drafter.hpp"

#include "protocol/draft_table.hpp"

namespace dspark::child {
namespace {

using namespace std::chrono_literals;

constexpr int kMaxFailuresInARow = 20;
/// A model that takes longer needs the core more than the worker needs the few microseconds.
constexpr Duration kMaxAnswerSpin = 200us;
/// Sending a signal takes microseconds. This bound keeps the wait within the slack that the watchdog leaves.
constexpr Duration kMaxWaitForExit = 900ms;

}  // namespace

void ChildDrafter::prepare(const Arena& arena) {
  arena_ = arena.bytes;
  supervisor_.attach(arena);
  generation_ = supervisor_.latest();
}

std::uint64_t ChildDrafter::incarnation() {
  if (generation_->number != supervisor_.latest_number()) {
    generation_ = supervisor_.latest();
    call_count_ = 0;
    failures_in_a_row_ = 0;
  }
  if (generation_->end_reason == nullptr) return generation_->number;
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
  const Mailbox& mailbox = generation_->mailbox;
  const Results theirs = mailbox.results(batch.entries.size(), call_.mode);
  call_.step_id = batch.step_id;
  call_.rows_offset = static_cast<std::uint64_t>(batch.rows.data() - arena_.data());
  call_.rows_bytes = batch.rows.size();
  call_.entry_count = static_cast<std::uint32_t>(batch.entries.size());
  call_.want_margins = batch.want_margins ? 1 : 0;
  std::copy(batch.entries.begin(), batch.entries.end(), mailbox.layout().entries.begin());
  protocol::clear(theirs);
  if (call(Op::step)) {
    // The worker checks a copy, which the child cannot change afterwards.
    protocol::copy(theirs, batch.results);
    generation_->has_drafted.store(true, std::memory_order_relaxed);
    failures_in_a_row_ = 0;
    return;
  }
  std::fill(batch.results.failed.begin(), batch.results.failed.end(), 1);
  if (++failures_in_a_row_ == kMaxFailuresInARow) give_up("it failed 20 steps in a row");
}

bool ChildDrafter::healthy() {
  // A child that failed the call has said so already. One whose results were bad does not know.
  if (generation_->last_call_succeeded) call(Op::health);
  return true;
}

std::string ChildDrafter::stats() {
  if (!call(Op::stats)) return "{}";
  const Layout& layout = generation_->mailbox.layout();
  return {layout.stats.data(), std::min<std::size_t>(layout.answer.stats_bytes, layout.stats.size())};
}

bool ChildDrafter::call(Op op) {
  Generation& generation = *generation_;
  if (generation.end_reason != nullptr) return false;
  const Mailbox& mailbox = generation.mailbox;
  call_.op = op;
  mailbox.layout().call = call_;
  generation.last_call_succeeded = false;
  mailbox.ring_call(++call_count_);

  const ChildOptions& options = supervisor_.options();
  if (!mailbox.await_answer(call_count_ - 1, std::min(options.spin, kMaxAnswerSpin),
                            Clock::now() + options.step_timeout, generation.exited.fd())) {
    give_up("it took longer than --step-timeout-ms");
    return false;
  }
  const Answer answer = mailbox.layout().answer;
  if (mailbox.layout().answered.count != call_count_ || answer.generation != generation.number ||
      answer.outcome > Outcome::backend_error) {
    give_up("it broke the child protocol: its answer does not fit the call");
    return false;
  }
  if (answer.outcome == Outcome::backend_error) give_up("it cannot go on");
  if (answer.outcome != Outcome::ok) return false;
  call_.reset_slots = 0;
  generation.last_call_succeeded = true;
  return true;
}

void ChildDrafter::give_up(const char* reason) {
  generation_->end(reason);
  generation_->given_up.signal();
  std::ignore = generation_->exited.wait_until(Clock::now() + kMaxWaitForExit);
}

}  // namespace dspark::child
