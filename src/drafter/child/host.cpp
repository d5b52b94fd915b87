#include "drafter/child/host.hpp"

#include <sys/socket.h>

#include "base/unix_socket.hpp"
#include "protocol/projection.hpp"

namespace dspark::child {
namespace {

void serve_call(Drafter& drafter, const Geometry& geometry, const Mailbox& mailbox, Bytes arena,
                std::span<Entry> entries) {
  Layout& layout = mailbox.layout();
  const Call& call = layout.call;
  mailbox.reset_slots().for_each([&](std::uint32_t slot) { drafter.reset(slot); });
  switch (call.op) {
    case Op::step:
      entries = entries.first(call.entry_count);
      mailbox.read_entries(entries);
      return drafter.step({call.step_id, call.want_margins != 0, entries,
                           arena.subspan(call.rows_offset, call.rows_bytes),
                           mailbox.results(call.entry_count, call.mode),
                           RowFormat::of(geometry, static_cast<RowFormat::States>(call.states))});
    case Op::begin_session:
      return drafter.begin_session(call.max_model_len, call.mode);
    case Op::stats:
      layout.answer.stats_bytes =
          static_cast<std::uint32_t>(drafter.stats().copy(layout.stats.data(), layout.stats.size()));
      return;
    case Op::health:
      if (!drafter.healthy()) throw std::runtime_error("the drafter says that it is unhealthy");
      return;
  }
}

bool still_healthy(Drafter& drafter) {
  try {
    return drafter.healthy();
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

void send_report(const Report& report) {
  const std::string line = to_line(report);
  ::send(kControlFd, line.data(), line.size(), MSG_NOSIGNAL);
}

void host_drafter(Drafter& drafter, std::uint64_t generation, Duration spin) {
  const Spec spec = drafter.spec();
  const Projection projection = drafter.row_projection();
  send_report({.event = Report::Event::ready,
               .generation = generation,
               .offer = {.spec = spec,
                         .accepts_smaller_window = drafter.accepts_smaller_window(),
                         .offers_projection = protocol::can_offer(projection, spec.geometry)},
               .reads_step_ids = drafter.reads_step_ids()});
  // The arena and the mailbox's three files come with the attach line, and then perhaps a file for the projection.
  std::array<std::byte, 256> attach_line{};
  std::vector<Fd> files = receive_with_fds(kControlFd, attach_line).fds;
  if (files.size() < 4) return;
  const Arena arena = adopt_arena(std::move(files[0]));
  const Mailbox mailbox({std::move(files[1]), std::move(files[2]), std::move(files[3])}, spec.geometry);
  if (files.size() > 4) {
    const Fd file = std::move(files[4]);
    protocol::pack_projection(projection, 0,
                              Mapping::of_file(file.get(), protocol::packed_projection_bytes(spec.geometry)).bytes());
  }
  drafter.prepare(arena);
  send_report({.event = Report::Event::attached, .generation = generation});

  Layout& layout = mailbox.layout();
  layout.answer.generation = generation;
  std::vector<Entry> entries(spec.geometry.max_slots);
  // Only a step promises more to come; polling after the status file's calls would keep an idle worker busy.
  Time spin_until;
  for (std::uint64_t served = 0; mailbox.await_call(served, spin_until - Clock::now(), kControlFd);) {
    if (layout.call.op == Op::step) spin_until = Clock::now() + spin;
    layout.answer.outcome = Outcome::ok;
    try {
      serve_call(drafter, spec.geometry, mailbox, arena.bytes, entries);
    } catch (const std::exception& error) {
      const bool healthy = layout.call.op != Op::health && still_healthy(drafter);
      layout.answer.outcome = healthy ? Outcome::request_error : Outcome::backend_error;
      send_report({.generation = generation,
                   .kind = healthy ? Report::Kind::request : Report::Kind::backend,
                   .message = error.what()});
    }
    mailbox.ring_answer(++served);
  }
}

}  // namespace dspark::child
