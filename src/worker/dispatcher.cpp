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

}  // namespace

Dispatcher::Dispatcher(Drafter& drafter, Transport& transport, Figures& figures, DrafterHealth& health,
                       std::string name, Faults faults, MutableBytes staging)
    : drafter_(drafter, health),
      transport_(&transport),
      figures_(&figures),
      health_(&health),
      name_(std::move(name)),
      projection_(drafter),
      engines_({drafter.spec(), drafter.accepts_smaller_window(), static_cast<std::uint32_t>(figures.engines.size()),
                projection_.is_offered()},
               name_, figures),
      injector_(machine().offer().spec.geometry, std::move(faults)),
      steps_({&drafter_, &health, &transport, &injector_, &figures}, machine().offer().spec.geometry, staging),
      incarnation_(drafter.incarnation()) {
  steps_.set_reads_step_ids(drafter.reads_step_ids());
}

void Dispatcher::handle(const Request& request, Time now) {
  const std::optional<protocol::Message> message = protocol::parse_message(request.message);
  const protocol::Header header = message ? message->header : protocol::Header{};
  const Bytes body = message ? message->body : Bytes{};
  const auto answer = [&](std::size_t bytes) { transport_->send_reply_to(request.connection, bytes); };
  if (const auto refusal = injector_.refuse(header, machine(), request.reply)) return answer(*refusal);
  const bool restarting = needs_drafter(header.op) && !drafter_is_ready(now);

  Engine* engine = &engines_.of_session(header.session);
  // Its last step, on a connection that it has given up on, is still in the drafter. It will ask again.
  if (engine->in_step) return answer(seal_reply(header, FrameStatus::internal, 0, request.reply));
  if (message && header.op == protocol::Op::hello && !restarting) engine = seat(*message, now);
  if (engine == nullptr) return answer(seal_reply(header, FrameStatus::capacity, 0, request.reply));

  const auto begun = engine->machine.begin(message, request.reply, restarting);
  if (begun.in_session) note_holder(*engine, request, begun.next == Next::begin_session);
  switch (begun.next) {
    case Next::draft:
      return steps_.add(*engine, request, begun.reset_slots, now);
    case Next::begin_session:
      return answer(begin_session(*engine, begun, body, request, now));
    case Next::end_session:
      answer(begun.reply_bytes);
      engine->machine.end_session();
      drop_holder(*engine);
      count_connected();
      drafter_.reset(engine->machine.assigned_slots(), now);
      return;
    case Next::render_stats:
      return answer(write_stats(begun.request, request.reply));
    case Next::render_spec:
      return answer(write_spec(header, request.reply));
    case Next::render_projection:
      return answer(seal_reply(
          header, FrameStatus::ok,
          projection_.write_reply(load<protocol::ProjectionRequest>(body), request.reply.subspan(sizeof header)),
          request.reply));
    case Next::send:
      drafter_.reset(begun.reset_slots, now);
      if (header.op == protocol::Op::hello) log_refused_hello(begun.status, body);
      return answer(begun.reply_bytes);
  }
}

void Dispatcher::take_turn() {
  // Bounded, so that a stream of other messages cannot keep the steps waiting.
  for (std::size_t left = engines_.is_shared() ? 2 * figures_->engines.size() : 0; left > 0; --left) {
    const std::optional<Request> request = transport_->receive_another();
    if (!request) break;
    handle(*request, Clock::now());
  }
  steps_.take_turn(connected_engines_ > 1);
}

bool Dispatcher::drafter_is_ready(Time now) {
  bool ready = false;
  bool restarted = false;
  drafter_.call(now, [&](Drafter& drafter) {
    const std::uint64_t incarnation = drafter.incarnation();
    if (incarnation != incarnation_) steps_.fail_all();
    if (incarnation == 0) return;
    if (incarnation != incarnation_) {
      const Spec spec = drafter.spec();
      if (spec.geometry != machine().offer().spec.geometry) {
        throw std::runtime_error("it came back with another geometry");
      }
      projection_ = ServedProjection(drafter);
      for (Engine& engine : engines_) engine.machine.forget_windows(spec, projection_.is_offered());
      steps_.set_reads_step_ids(drafter.reads_step_ids());
    }
    restarted = std::exchange(incarnation_, incarnation) != incarnation;
    ready = true;
  });
  if (!restarted) return ready;
  health_->restarted();
  for (Engine& engine : engines_) {
    if (engine.machine.session()) tell_drafter_of_session(engine, {}, now);
  }
  return ready;
}

Engine* Dispatcher::seat(const protocol::Message& hello, Time now) {
  const auto& [header, body] = hello;
  // The state machine refuses these, with the right status.
  if (header.session == 0 || protocol::judge_hello(body, machine().offer()) != FrameStatus::ok) {
    return &engines_.of_session(header.session);
  }
  const auto asked = load<protocol::Hello>(body);
  if (is_draining() && protocol::is_pooled(asked.extensions)) return nullptr;

  protocol::SlotSet freed;
  Engine* const engine = engines_.seat(header, asked, now, freed);
  drafter_.reset(freed, now);
  if (engine == nullptr) {
    figures_->engines_turned_away.add();
    log_refusal_(
        "turned away \"{}\", which asked for {} slots: other engines hold them, or max_engines ({}) is reached",
        client_name(asked.name), asked.max_slots, figures_->engines.size());
    return nullptr;
  }
  const auto& session = engine->machine.session();
  if (session && session->id != header.session && engine->holder != 0) {
    figures_->takeovers.add();
    log_refusal_("\"{}\" takes the session from \"{}\", which is still connected; to serve both, raise max_engines",
                 client_name(asked.name), printable(engine->figures->name(), R"("\)"));
  }
  return engine;
}

/// A session that the drafter does not take is ended, so that the next HELLO starts afresh.
bool Dispatcher::tell_drafter_of_session(Engine& engine, const protocol::SlotSet& slots_to_reset, Time now) {
  const StateMachine::Session session = engine.machine.session().value_or(StateMachine::Session{});
  const bool told =
      drafter_.reset(slots_to_reset, now) && drafter_.begin_session({session.max_model_len, session.mode}, now);
  if (told) {
    health_->session_begun();
    return true;
  }
  if (health_->session_refused(now) && !drafter_.can_begin_a_session(Clock::now())) health_->takes_no_session();
  engine.machine.end_session();
  drafter_.check_health();
  return false;
}

void Dispatcher::note_holder(Engine& engine, const Request& request, bool by_hello) {
  // That closes the connection which held the only session. In a shared worker it may be another engine's.
  if (by_hello && !engines_.is_shared()) transport_->on_hello(request.connection);
  if (engine.holder == request.connection && !by_hello) return;
  if (engine.holder != request.connection) {
    // A connection holds one session, or one peer could keep every place.
    for (Engine& other : engines_) {
      if (&other == &engine || other.holder == request.connection) drop_holder(other);
    }
    engine.holder = request.connection;
    transport_->protect(engine.holder);
    engine.figures->scheme.set(static_cast<std::uint64_t>(request.scheme) + 1);
  }
  count_connected();
}

void Dispatcher::drop_holder(Engine& engine) {
  if (engine.holder == 0) return;
  transport_->unprotect(std::exchange(engine.holder, 0));
  engine.holder_closed_at = Clock::now();
  engine.figures->scheme.set(0);
}

void Dispatcher::count_connected() {
  connected_engines_ = 0;
  std::size_t pooled = 0;
  for (Engine& engine : engines_) {
    const auto& session = engine.machine.session();
    engine.figures->slots.set(session ? engine.machine.assigned_count() : 0);
    if (engine.holder == 0) continue;
    ++connected_engines_;
    if (session && protocol::is_pooled(session->extensions)) ++pooled;
  }
  figures_->pooled_engines.set(pooled);
}

std::size_t Dispatcher::begin_session(Engine& engine, const StateMachine::Begun& begun, Bytes body,
                                      const Request& request, Time now) {
  const auto hello = load<protocol::Hello>(body);
  const Mode mode{hello.sample_mode};
  engine.figures->set_name(hello.name);
  if (!tell_drafter_of_session(engine, begun.reset_slots, now)) {
    figures_->counters.internal_errors.add();
    return seal_reply(begun.request, FrameStatus::internal, 0, request.reply);
  }
  log_session_("client \"{}\" {} a {} session over {}://", client_name(hello.name),
               begun.reset_slots.empty() ? "resumed" : "began", mode == Mode::sampled ? "sampled" : "greedy",
               to_string(request.scheme));
  return begun.reply_bytes;
}

std::size_t Dispatcher::write_stats(const protocol::Header& request, MutableBytes reply) {
  fetch_drafter_stats();
  const MutableBytes body = reply.subspan(sizeof request);
  std::string json = render_stats(*figures_, name_, Clock::now() - started_, drafter_stats_, request.session);
  if (json.size() > body.size()) json = render_stats(*figures_, name_, Clock::now() - started_, {}, request.session);
  copy_bytes(std::as_bytes(std::span(json)), body);
  return seal_reply(request, FrameStatus::ok, json.size(), reply);
}

std::size_t Dispatcher::write_spec(const protocol::Header& request, MutableBytes reply) const {
  const std::string json = protocol::offer_to_json(machine().offer()).dump();
  copy_bytes(std::as_bytes(std::span(json)), reply.subspan(sizeof request));
  return seal_reply(request, FrameStatus::ok, json.size(), reply);
}

void Dispatcher::publish() {
  for (Engine& engine : engines_) {
    if (engine.holder == 0 || transport_->is_open(engine.holder)) continue;
    drop_holder(engine);
    count_connected();
  }
  if (drafter_stats_wanted_.load(std::memory_order_relaxed) && drafter_stats_wanted_.exchange(false)) {
    fetch_drafter_stats();
  }
}

void Dispatcher::fetch_drafter_stats() {
  std::string json;
  if (health_->has_restarted()) drafter_is_ready(Clock::now());
  if (!drafter_.call(Clock::now(), [&](Drafter& drafter) { json = drafter.stats(); })) drafter_.check_health();
  if (json == drafter_stats_) return;
  const std::lock_guard lock(drafter_stats_mutex_);
  drafter_stats_.swap(json);
}

std::string Dispatcher::drafter_stats() {
  const std::lock_guard lock(drafter_stats_mutex_);
  return drafter_stats_;
}

void Dispatcher::refresh_drafter_stats() {
  drafter_stats_wanted_ = true;
  contain(log_failure_, "the transport", [this] { transport_->wake(); });
}

std::string Dispatcher::stats() {
  std::string json = render_stats(*figures_, name_, Clock::now() - started_, drafter_stats());
  refresh_drafter_stats();
  return json;
}

void Dispatcher::log_refused_hello(FrameStatus status, Bytes body) {
  const protocol::Hello hello = protocol::read_hello(body);
  std::string cause = status == FrameStatus::internal ? "the drafter is restarting"
                                                      : protocol::explain_refusal(body, machine().offer());
  if (cause.empty())
    cause = status == FrameStatus::stale_seq ? "its seq is not above the session's last" : "its session id is 0";
  log_refusal_("refused the HELLO of \"{}\" with {}: {}", client_name(hello.name), to_string(status), cause);
}

}  // namespace dspark::worker
