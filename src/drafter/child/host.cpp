#include "drafter/child/host.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include <csignal>

namespace dspark::child {
namespace {

/// The arena and the mailbox's three files, which come with the attach line. Nothing if the worker has gone.
std::optional<std::array<Fd, 4>> receive_files() {
  std::array<int, 4> fds{};
  std::array<char, 256> line{};
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof fds)> rights{};
  iovec data{line.data(), line.size()};
  msghdr message{nullptr, 0, &data, 1, rights.data(), rights.size(), 0};
  if (::recvmsg(kControlFd, &message, MSG_CMSG_CLOEXEC) <= 0 || message.msg_controllen < CMSG_LEN(sizeof fds))
    return {};
  fds = load<decltype(fds)>(rights, CMSG_LEN(0));
  return std::array{Fd(fds[0]), Fd(fds[1]), Fd(fds[2]), Fd(fds[3])};
}

void serve_call(Drafter& drafter, const Mailbox& mailbox, Bytes arena) {
  Layout& layout = mailbox.layout();
  const Call& call = layout.call;
  mailbox.reset_slots().for_each([&](std::uint32_t slot) { drafter.reset(slot); });
  switch (call.op) {
    case Op::step:
      return drafter.step({call.step_id, call.want_margins != 0, mailbox.entries(call.entry_count),
                           arena.subspan(call.rows_offset, call.rows_bytes),
                           mailbox.results(call.entry_count, call.mode),
                           mailbox.step_ids(call.has_step_ids == 1 ? call.entry_count : 0)});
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

void die_with_worker() {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::fcntl(kControlFd, F_SETFD, FD_CLOEXEC);
  // A worker that died before the first of these calls has set off no signal.
  pollfd control{kControlFd, 0, 0};
  if (::poll(&control, 1, 0) > 0 && (control.revents & POLLHUP) != 0) std::ignore = ::raise(SIGKILL);
}

void send_report(const Report& report) {
  const std::string line = to_line(report);
  ::send(kControlFd, line.data(), line.size(), MSG_NOSIGNAL);
}

void host_drafter(Drafter& drafter, std::uint64_t generation, Duration spin) {
  const Spec spec = drafter.spec();
  send_report({.event = Report::Event::ready,
               .generation = generation,
               .offer = {spec, drafter.accepts_smaller_window()},
               .reads_step_ids = drafter.reads_step_ids()});
  auto files = receive_files();
  if (!files) return;
  auto& [arena_file, memory, call_event, answer_event] = *files;
  const Arena arena = adopt_arena(std::move(arena_file));
  const Mailbox mailbox({std::move(memory), std::move(call_event), std::move(answer_event)}, spec.geometry);
  drafter.prepare(arena);
  send_report({.event = Report::Event::attached, .generation = generation});

  Layout& layout = mailbox.layout();
  layout.answer.generation = generation;
  // Only a step promises more to come; polling after the status file's calls would keep an idle worker busy.
  Time spin_until;
  for (std::uint64_t served = 0; mailbox.await_call(served, spin_until - Clock::now(), kControlFd);) {
    if (layout.call.op == Op::step) spin_until = Clock::now() + spin;
    layout.answer.outcome = Outcome::ok;
    try {
      serve_call(drafter, mailbox, arena.bytes);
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
