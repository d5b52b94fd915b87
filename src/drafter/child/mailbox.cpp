#include "drafter/child/mailbox.hpp"

#include <sched.h>
#include <sys/eventfd.h>

namespace dspark::child {
namespace {

std::size_t results_end(const Geometry& geometry) {
  return sizeof(Layout) + std::size_t{4} * geometry.max_slots * geometry.num_spec * (3 + 2 * kSupportSize);
}

std::size_t wide_offset(const Geometry& geometry) { return round_up(results_end(geometry), alignof(WideLayout)); }

std::size_t mailbox_bytes(const Geometry& geometry) {
  return geometry.max_slots > kMaxSlots ? wide_offset(geometry) + sizeof(WideLayout) : results_end(geometry);
}

Fd make_event() { return checked_fd(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"); }

// Each side writes its own word and then reads the other's, sequentially consistent, so that no wake-up is lost.
void ring(Bell& bell, const Fd& event, std::uint64_t number) {
  bell.count = number;
  if (bell.listener_asleep != 0) ::eventfd_write(event.get(), 1);
}

bool await(Bell& bell, const Fd& event, std::uint64_t seen, Duration spin, Time deadline, int stop_fd) {
  const Time spin_until = std::min(deadline, Clock::now() + spin);
  while (bell.count == seen && Clock::now() < spin_until) ::sched_yield();  // The other side may need this core.
  for (bool waiting = true; waiting && bell.count == seen;) {
    bell.listener_asleep = 1;
    std::array<pollfd, 2> fds = {{{stop_fd, POLLIN, 0}, {event.get(), POLLIN, 0}}};
    waiting = bell.count == seen && poll_until(fds, deadline) && fds[0].revents == 0 && Clock::now() < deadline;
    bell.listener_asleep = 0;
    eventfd_t rings = 0;
    ::eventfd_read(event.get(), &rings);
  }
  return bell.count != seen;
}

}  // namespace

Mailbox::Files Mailbox::make_files(const Geometry& geometry) {
  return {make_memory_file("dspark-mailbox", mailbox_bytes(geometry)), make_event(), make_event()};
}

Mailbox::Mailbox(Files files, const Geometry& geometry)
    : files_(std::move(files)),
      num_spec_(geometry.num_spec),
      positions_(geometry.max_slots * num_spec_),
      memory_(Mapping::of_file(files_.memory.get(), mailbox_bytes(geometry))),
      wide_(geometry.max_slots > kMaxSlots ? reinterpret_cast<WideLayout*>(&memory_.bytes()[wide_offset(geometry)])
                                           : nullptr) {}

EntryRecord* Mailbox::records() const { return wide_ != nullptr ? wide_->entries.data() : layout().entries.data(); }

void Mailbox::write_entries(std::span<const Entry> entries) const {
  for (std::size_t i = 0; i < entries.size(); ++i) {
    records()[i] = load<EntryRecord>(bytes_of(entries[i]));
    store(step_ids(), i * sizeof(std::uint64_t), entries[i].step_id);
  }
}

void Mailbox::read_entries(std::span<Entry> entries) const {
  const Call& call = layout().call;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    store(std::as_writable_bytes(entries.subspan(i)), 0, records()[i]);
    entries[i].step_id =
        call.has_step_ids == 1 ? load<std::uint64_t>(step_ids(), i * sizeof(std::uint64_t)) : call.step_id;
  }
}

protocol::SlotSet Mailbox::reset_slots() const {
  return wide_ != nullptr ? wide_->reset_slots : protocol::SlotSet{{layout().call.reset_slots}};
}

void Mailbox::set_reset_slots(const protocol::SlotSet& slots) const {
  if (wide_ != nullptr) {
    wide_->reset_slots = slots;
  } else {
    layout().call.reset_slots = static_cast<std::uint32_t>(slots.words[0]);
  }
}

Results Mailbox::results(std::size_t entry_count, Mode mode) const {
  auto* const ints = reinterpret_cast<std::int32_t*>(&layout() + 1);
  auto* const floats = reinterpret_cast<float*>(&layout() + 1);
  const std::size_t used = entry_count * num_spec_;
  const std::size_t used_support = mode == Mode::sampled ? used * kSupportSize : 0;
  return {{ints, used},
          {floats + positions_, used},
          {floats + 2 * positions_, used},
          {ints + 3 * positions_, used_support},
          {floats + (3 + kSupportSize) * positions_, used_support},
          {wide_ != nullptr ? wide_->failed.data() : layout().failed.data(), entry_count}};
}

void Mailbox::ring_call(std::uint64_t number) const { ring(layout().called, files_.call_event, number); }
void Mailbox::ring_answer(std::uint64_t number) const { ring(layout().answered, files_.answer_event, number); }

bool Mailbox::await_call(std::uint64_t seen, Duration spin, int stop_fd) const {
  return await(layout().called, files_.call_event, seen, spin, kNever, stop_fd);
}

bool Mailbox::await_answer(std::uint64_t seen, Duration spin, Time deadline, int stop_fd) const {
  return await(layout().answered, files_.answer_event, seen, spin, deadline, stop_fd);
}

}  // namespace dspark::child
