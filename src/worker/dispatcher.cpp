#include "worker/dispatcher.hpp"

#include "base/text.hpp"
#include "protocol/spec_json.hpp"
#include "worker/stats.hpp"

namespace dspark::worker {
namespace {

/// For use between quotes, which a peer must not be able to close.
template <std::size_t kSize>
std::string client_name(const std::array<char, kSize>& field) {
  return printable(unpadded(field), R"("\)");
}

using Next = StateMachine::Next;

std::uint32_t clamped_us(Duration span) {
  return static_cast<std::uint32_t>(std::min<std::int64_t>(whole_us(span), std::numeric_limits<std::uint32_t>::max()));
}

}  // namespace

Dispatcher::Dispatcher(Drafter& drafter, Transport& transport, Figures& figures, DrafterHealth& health,
                       std::string name, Faults faults)
    : drafter_(&drafter),
      transport_(&transport),
      figures_(&figures),
      health_(&health),
      name_(std::move(name)),
      machine_({drafter.spec(), drafter.accepts_smaller_window()}, name_, figures.counters),
      injector_(machine_.offer().spec.geometry, std::move(faults)),
      incarnation_(drafter.incarnation()) {}

/// Every call to the drafter goes through here, so that the watchdog can time it. False if it threw.
template <typename Call>
bool Dispatcher::call_drafter(Time now, Call call) {
  health_->call_began(now);
  bool succeeded = false;
  try {
    call();
    succeeded = true;
  } catch (const std::exception& error) {
    log_drafter_("the drafter failed: {}", error.what());
  } catch (...) {
    log_drafter_("the drafter failed with an exception of an unknown type");
  }
  health_->call_ended();
  return succeeded;
}

void Dispatcher::handle(const Request& request) {
  const std::optional<protocol::Message> message = protocol::parse_message(request.message);
  const protocol::Header header = message ? message->header : protocol::Header{};
  const Bytes body = message ? message->body : Bytes{};
  if (const auto refusal = injector_.refuse(header, machine_, request.reply)) return transport_->send(*refusal);
  const Time received = Clock::now();
  const bool restarting = needs_drafter(header.op) && !drafter_is_ready(received);
  const auto begun = machine_.begin(message, request.reply, restarting);
  if (begun.in_session) note_holder(request, begun.next == Next::begin_session);

  std::optional<std::size_t> reply_bytes = begun.reply_bytes;
  switch (begun.next) {
    case Next::draft:
      reply_bytes = injector_.tamper(machine_, request.reply, draft(begun, request.reply, received));
      break;
    case Next::begin_session:
      reply_bytes = begin_session(begun, body, request, received);
      break;
    case Next::render_stats:
      reply_bytes = write_stats(begun.request, request.reply);
      break;
    case Next::render_spec:
      reply_bytes = write_spec(header, request.reply);
      break;
    case Next::send:
      if (!begun.reset_slots.empty()) call_drafter(received, [&] { reset_slots(begun.reset_slots); });
      if (header.op == protocol::Op::hello) log_refused_hello(begun.status, body);
      break;
  }
  reply_bytes ? transport_->send(*reply_bytes) : transport_->close(request.connection);
}

bool Dispatcher::drafter_is_ready(Time now) {
  bool ready = false;
  bool restarted = false;
  call_drafter(now, [&] {
    const std::uint64_t incarnation = drafter_->incarnation();
    if (incarnation == 0) return;
    if (incarnation != incarnation_) {
      const Spec spec = drafter_->spec();
      if (spec.geometry != machine_.offer().spec.geometry)
        throw std::runtime_error("it came back with another geometry");
      machine_.forget_windows(spec);
    }
    restarted = std::exchange(incarnation_, incarnation) != incarnation;
    ready = true;
  });
  if (restarted) health_->restarted();
  if (restarted && machine_.session()) tell_drafter_of_session({}, now);
  return ready;
}

/// A session that the drafter does not take is ended, so that the next HELLO starts afresh.
bool Dispatcher::tell_drafter_of_session(const protocol::SlotSet& slots_to_reset, Time now) {
  const bool told = call_drafter(now, [&] {
    reset_slots(slots_to_reset);
    drafter_->begin_session(machine_.session()->max_model_len, machine_.session()->mode);
  });
  told ? health_->session_begun() : health_->session_refused(now);
  if (told) return true;
  machine_.end_session();
  ask_drafter_health();
  return false;
}

void Dispatcher::ask_drafter_health() {
  bool healthy = false;
  call_drafter(Clock::now(), [&] { healthy = drafter_->healthy(); });
  if (!healthy) health_->reported_unhealthy();
}

void Dispatcher::note_holder(const Request& request, bool by_hello) {
  if (by_hello) transport_->on_hello(request.connection);
  if (std::exchange(holder_, request.connection) == request.connection) return;
  transport_->protect(holder_);
  figures_->engine_scheme.set(static_cast<std::uint64_t>(request.scheme) + 1);
}

void Dispatcher::reset_slots(const protocol::SlotSet& slots) {
  slots.for_each([this](std::uint32_t slot) { drafter_->reset(slot); });
}

std::size_t Dispatcher::begin_session(const StateMachine::Begun& begun, Bytes body, const Request& request, Time now) {
  const auto hello = load<protocol::Hello>(body);
  const Mode mode{hello.sample_mode};
  if (!tell_drafter_of_session(begun.reset_slots, now)) {
    figures_->counters.internal_errors.add();
    return seal_reply(begun.request, FrameStatus::internal, 0, request.reply);
  }
  log_session_("client \"{}\" {} a {} session over {}://", client_name(hello.name),
               begun.reset_slots.empty() ? "resumed" : "began", mode == Mode::sampled ? "sampled" : "greedy",
               to_string(request.scheme));
  return begun.reply_bytes;
}

std::size_t Dispatcher::draft(const StateMachine::Begun& begun, MutableBytes reply, Time received) {
  const Batch& batch = machine_.batch();
  const Time work_began = Clock::now();
  const bool failed = !call_drafter(injector_.delay() ? Clock::now() : work_began, [&] {
    reset_slots(begun.reset_slots);
    if (!batch.entries.empty()) drafter_->step(batch);
  });
  const Time now = Clock::now();
  const StateMachine::Timing timing{clamped_us(now - work_began), clamped_us(now - received)};
  const StateMachine::Finished finished = machine_.finish(failed, timing, reply);
  figures_->worker_us.record(timing.total_us);

  if (!batch.entries.empty()) {
    using Result = DrafterHealth::StepResult;
    const bool served = finished.failed_entries < batch.entries.size();
    health_->step_ended(failed ? Result::threw : served ? Result::some_entry_served : Result::every_entry_failed);
  }
  if (finished.failed_entries > 0) {
    if (!failed) log_drafter_("an entry was answered INTERNAL: {}", finished.fault);
    ask_drafter_health();
    call_drafter(now, [&] { reset_slots(finished.reset_slots); });
  }
  return finished.reply_bytes;
}

std::size_t Dispatcher::write_stats(const protocol::Header& request, MutableBytes reply) {
  fetch_drafter_stats();
  const MutableBytes body = reply.subspan(sizeof request);
  std::string json = render_stats(*figures_, name_, Clock::now() - started_, drafter_stats_);
  if (json.size() > body.size()) json = render_stats(*figures_, name_, Clock::now() - started_, {});
  copy_bytes(std::as_bytes(std::span(json)), body);
  return seal_reply(request, FrameStatus::ok, json.size(), reply);
}

std::size_t Dispatcher::write_spec(const protocol::Header& request, MutableBytes reply) const {
  const std::string json = protocol::offer_to_json(machine_.offer()).dump();
  copy_bytes(std::as_bytes(std::span(json)), reply.subspan(sizeof request));
  return seal_reply(request, FrameStatus::ok, json.size(), reply);
}

void Dispatcher::publish() {
  if (holder_ != 0 && !transport_->is_open(holder_)) {
    holder_ = 0;
    figures_->engine_scheme.set(0);
  }
  if (drafter_stats_wanted_.load(std::memory_order_relaxed) && drafter_stats_wanted_.exchange(false)) {
    fetch_drafter_stats();
  }
}

void Dispatcher::fetch_drafter_stats() {
  std::string json;
  call_drafter(Clock::now(), [&] { json = drafter_->stats(); });
  if (json == drafter_stats_) return;
  const std::lock_guard lock(drafter_stats_mutex_);
  drafter_stats_.swap(json);
}

std::string Dispatcher::stats() {
  std::unique_lock lock(drafter_stats_mutex_);
  const std::string drafter_json = drafter_stats_;
  lock.unlock();
  drafter_stats_wanted_ = true;
  transport_->wake();
  return render_stats(*figures_, name_, Clock::now() - started_, drafter_json);
}

void Dispatcher::log_refused_hello(FrameStatus status, Bytes body) {
  const protocol::Hello hello = protocol::read_hello(body);
  std::string cause =
      status == FrameStatus::internal ? "the drafter is restarting" : protocol::explain_refusal(body, machine_.offer());
  if (cause.empty())
    cause = status == FrameStatus::stale_seq ? "its seq is not above the session's last" : "its session id is 0";
  log_refusal_("refused the HELLO of \"{}\" with {}: {}", client_name(hello.name), to_string(status), cause);
}

}  // namespace dspark::worker
