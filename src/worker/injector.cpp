#include "worker/injector.hpp"

#include "base/contain.hpp"

namespace dspark::worker {
namespace {

bool fires(Times& times) {
  const Times before = times;
  if (before == Times::once) times = Times::never;
  return before != Times::never;
}

}  // namespace

// Both sides let the old faults die outside the lock, since their functions may have locks of their own.
void Injector::replace(Faults faults) {
  const std::lock_guard lock(mutex_);
  std::swap(replacement_, faults);
  replaced_ = true;
}

std::optional<std::size_t> Injector::refuse(const protocol::Header& request, const StateMachine& machine,
                                            MutableBytes reply) {
  if (replaced_.load(std::memory_order_relaxed)) {
    const std::lock_guard lock(mutex_);
    std::swap(faults_, replacement_);
    replaced_ = false;
  }
  if (request.op != protocol::Op::hello && request.op != protocol::Op::step) return {};
  Faults::Refusal& refusal = request.op == protocol::Op::hello ? faults_.hello : faults_.step;
  if (!fires(refusal.times)) return {};
  const bool describes_worker = request.op == protocol::Op::hello && refusal.status <= FrameStatus::config_mismatch;
  store(reply, sizeof request, machine.hello_reply({}));
  return seal_reply(request, refusal.status, describes_worker ? sizeof(protocol::HelloReply) : 0, reply);
}

bool Injector::delay() const {
  if (faults_.delay.count() <= 0) return false;
  std::ignore = stopping_.wait_until(Clock::now() + faults_.delay);
  return true;
}

std::optional<std::size_t> Injector::tamper(const StateMachine& machine, MutableBytes reply, std::size_t reply_bytes) {
  if (faults_.on_entry) contain(log_, "on_entry", [&] { report_entries(machine.step()); });
  if (fires(faults_.drop)) return {};
  if (faults_.entry.times != Times::never) {
    override_entries(machine, reply.first(reply_bytes).subspan(sizeof(protocol::Header)));
  }
  if (!faults_.edit_reply) return reply_bytes;
  std::vector<std::byte> edited(reply.data(), reply.data() + reply_bytes);
  if (!contain(log_, "edit_reply", [&] { std::exchange(faults_.edit_reply, nullptr)(edited); })) return reply_bytes;
  edited.resize(std::min(edited.size(), reply.size()));
  copy_bytes(edited, reply);
  return edited.size();
}

void Injector::report_entries(const protocol::StepRequest& step) const {
  for (const protocol::StepEntry& entry : std::span(step.entries).first(step.size())) {
    faults_.on_entry({step.head.step_id, entry.slot, entry.generation, entry.first_pos, entry.row_count,
                      entry.anchor_token, entry.anchor_pos, (entry.flags & protocol::kNewGeneration) != 0,
                      (entry.flags & protocol::kNeedDraft) != 0, (entry.flags & protocol::kResync) != 0});
  }
}

/// Leaves a reply that is consistent in every other way, so that a client's handling of the status is what is tested.
void Injector::override_entries(const StateMachine& machine, MutableBytes body) {
  const protocol::StepRequest& step = machine.step();
  const Geometry& geometry = machine.geometry();
  protocol::parse_step_reply(body, step, geometry, scratch_);
  bool hit = false;
  for (std::size_t i = 0; i < step.size(); ++i) {
    if (faults_.entry.slot.value_or(step.entries[i].slot) != step.entries[i].slot) continue;
    hit = true;
    protocol::EntryReply& answer = scratch_.entries[i];
    if (answer.status == EntryStatus::deferred) continue;
    answer.status = faults_.entry.status;
    if (answer.status == EntryStatus::partial_window) answer.window_rows /= 2;
    if (protocol::is_usable(answer.status)) continue;
    answer.window_rows = 0;
    scratch_.masks[i] = 0;
    protocol::clear(scratch_.drafts_of(i));
  }
  if (hit && fires(faults_.entry.times)) protocol::write_step_reply(scratch_, body);
}

}  // namespace dspark::worker
