#include "worker/sessions/sessions.hpp"

#include "base/text.hpp"

namespace dspark::worker {

std::string quotable(std::string_view client_name) { return printable(client_name, R"("\)"); }

Engine* Sessions::admit(const protocol::Message& hello, Time now, protocol::SlotSet& freed) {
  const auto& [header, body] = hello;
  // The state machine refuses these, with the right status.
  if (header.session == 0 || protocol::judge_hello(body, offer()) != FrameStatus::ok) {
    return &engines_.of_session(header.session);
  }
  const auto asked = load<protocol::Hello>(body);
  if (is_draining() && protocol::is_pooled(asked.extensions)) return nullptr;

  const bool is_newcomer = !engines_.of_session(header.session).machine.session();
  Engine* const engine = engines_.find_place(header, asked, now, freed);
  if (engine == nullptr) {
    figures_->engines_turned_away.add();
    log_refusal_(
        "turned away \"{}\", which asked for {} slots: other engines hold them, or max_engines ({}) is reached",
        quotable(unpadded(asked.name)), asked.max_slots, figures_->engines.size());
    return nullptr;
  }
  if (is_newcomer && engine->holder != 0 && !freed.empty()) {
    figures_->takeovers.add();
    log_refusal_("\"{}\" takes the session from \"{}\", which is still connected; to serve both, raise max_engines",
                 quotable(unpadded(asked.name)), quotable(engine->figures->name()));
  }
  // The new session resets its own.
  engine->machine.assigned_slots().for_each([&](std::uint32_t slot) { freed.erase(slot); });
  return engine;
}

void Sessions::log_accepted_hello(const Engine& engine, Scheme scheme, bool resumed) {
  const auto& session = engine.machine.session();
  log_session_("client \"{}\" {} a {} session over {}://", quotable(engine.figures->name()),
               resumed ? "resumed" : "began", session && session->settings.mode == Mode::sampled ? "sampled" : "greedy",
               to_string(scheme));
}

void Sessions::log_refused_hello(FrameStatus status, Bytes body) {
  std::string cause =
      status == FrameStatus::internal ? "the drafter is restarting" : protocol::explain_refusal(body, offer());
  if (cause.empty())
    cause = status == FrameStatus::stale_seq ? "its seq is not above the session's last" : "its session id is 0";
  log_refusal_("refused the HELLO of \"{}\" with {}: {}", quotable(unpadded(protocol::read_hello(body).name)),
               to_string(status), cause);
}

void Sessions::note_holder(Engine& engine, const Request& request, const protocol::Message& message, Time now) {
  const bool is_hello = message.header.op == protocol::Op::hello;
  if (engine.holder == request.connection && !is_hello) return;
  if (is_hello) engine.figures->set_name(protocol::read_hello(message.body).name);
  // A connection holds one session, or one peer could keep every place.
  for (Engine& each : engines_) {
    if (&each == &engine || each.holder == request.connection) drop_holder(each, now);
    if (each.stub_holder == request.connection) each.stub_holder = 0;
  }
  if (request.scheme == Scheme::tcp) {
    // On tcp://, a HELLO closes the previous holder's connection.
    if (is_hello && engine.stub_holder != 0) transport_->close(engine.stub_holder);
    engine.stub_holder = request.connection;
  }
  engine.holder = request.connection;
  transport_->set_holds_session(engine.holder, true);
  engine.figures->scheme.set(static_cast<std::uint64_t>(request.scheme) + 1);
  update_figures();
}

void Sessions::end(Engine& engine, Time now) {
  engine.machine.end_session();
  drop_holder(engine, now);
  update_figures();
}

const Engine* Sessions::drop_closed_holder(const TimeSource& clock) {
  for (Engine& engine : engines_) {
    if (engine.holder == 0 || transport_->is_open(engine.holder)) continue;
    drop_holder(engine, clock());
    update_figures();
    return &engine;
  }
  return nullptr;
}

void Sessions::drop_holder(Engine& engine, Time now) {
  if (engine.holder == 0) return;
  transport_->set_holds_session(std::exchange(engine.holder, 0), false);
  engine.holder_closed_at = now;
  engine.figures->scheme.set(0);
}

void Sessions::update_figures() {
  connected_count_ = 0;
  std::size_t pooled = 0;
  for (const Engine& engine : engines_) {
    const auto& session = engine.machine.session();
    engine.figures->slots.set(session ? engine.machine.assigned_count() : 0);
    if (engine.holder == 0) continue;
    ++connected_count_;
    if (session && protocol::is_pooled(session->extensions)) ++pooled;
  }
  figures_->pooled_engines.set(pooled);
}

}  // namespace dspark::worker
