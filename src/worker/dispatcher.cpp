#include "worker/dispatcher.hpp"

#include "protocol/spec_json.hpp"

namespace dspark::worker {

Dispatcher::Dispatcher(Drafter& drafter, Transport& transport, Figures& figures, DrafterHealth& health,
                       const std::string& name, Faults faults, MutableBytes memory, TimeSource clock,
                       const Stalls* stalls)
    : clock_(std::move(clock)),
      sizes_(drafter.spec(), figures.engines.size()),
      drafter_(drafter, health),
      transport_(&transport),
      figures_(&figures),
      projection_(drafter),
      sessions_({sizes_.offered, drafter.accepts_smaller_window(), static_cast<std::uint32_t>(figures.engines.size()),
                 projection_.is_offered(), sizes_.limits.request_bytes},
                name, figures, transport),
      injector_(sessions_.offer().spec.geometry, std::move(faults)),
      steps_({&drafter_, &health, &transport, &injector_, &figures, &sessions_, &clock_, stalls},
             drafter.spec().geometry, {memory.first(sizes_.staging_bytes), memory.subspan(sizes_.staging_bytes)}),
      restarts_(health.restartable(), drafter_, sessions_, steps_, projection_),
      stats_(figures, name) {}

void Dispatcher::handle(const Request& request) {
  using Next = StateMachine::Next;
  const Time now = clock_();
  const std::optional<protocol::Message> parsed = protocol::parse_message(request.message);
  const protocol::Message message = parsed.value_or(protocol::Message{});
  const protocol::Header& header = message.header;
  const auto answer = [&](std::size_t bytes) { transport_->send(request.connection, bytes); };
  if (const auto refusal = injector_.refuse(header, sessions_.first_machine(), request.reply)) return answer(*refusal);
  const bool restarting = needs_drafter(header.op) && !restarts_.drafter_is_ready(now);

  Engine* engine = &sessions_.engines().of_session(header.session);
  // Its last step, on a connection that it has given up on, is still in the drafter. It will ask again.
  if (engine->in_step) return answer(seal_reply(header, FrameStatus::internal, 0, request.reply));
  if (header.op == protocol::Op::hello && !restarting) {
    protocol::SlotSet freed;
    engine = sessions_.admit(message, now, freed);
    steps_.reset(freed, now);
    if (engine == nullptr) return answer(seal_reply(header, FrameStatus::capacity, 0, request.reply));
  }

  const auto begun = engine->machine.begin(parsed, request.reply, restarting);
  if (begun.in_session) sessions_.note_holder(*engine, request, message, now);
  switch (begun.next) {
    case Next::draft:
      has_just_received_ = true;
      return steps_.add(*engine, request, begun.reset_slots, now);
    case Next::begin_session:
      return answer(begin_session(*engine, begun, request, now));
    case Next::end_session:
      sessions_.end(*engine, now);
      answer(begun.reply_bytes);
      steps_.reset(engine->machine.assigned_slots(), now);
      return;
    case Next::render:
      return answer(render(message, request.reply));
    case Next::send:
      steps_.reset(begun.reset_slots, now);
      if (header.op == protocol::Op::hello) sessions_.log_refused_hello(begun.status, message.body);
      return answer(begun.reply_bytes);
  }
}

void Dispatcher::take_turn() {
  // A lone engine's round is spared the look, since only another engine could add to its batch.
  const bool looks = !has_just_received_ || sessions_.connected_count() > 1;
  // Bounded, so that a stream of other messages cannot keep the steps waiting.
  for (std::size_t left = looks ? 2 * figures_->engines.size() : 0; left > 0; --left) {
    const std::optional<Request> request = transport_->poll();
    if (!request) break;
    handle(*request);
  }
  // A new step has just had this check. Work that was left over must not reach a drafter that has since restarted.
  if (!std::exchange(has_just_received_, false)) restarts_.drafter_is_ready(clock_());
  steps_.take_turn();
}

std::size_t Dispatcher::begin_session(Engine& engine, const StateMachine::Begun& begun, const Request& request,
                                      Time now) {
  steps_.start_over(engine, begun.reset_slots);
  const auto& session = engine.machine.session();
  if (session && drafter_.begin_session(session->settings, begun.reset_slots, now)) {
    sessions_.log_accepted_hello(engine, request.scheme, begun.reset_slots.empty());
    return begun.reply_bytes;
  }
  // So that the next HELLO starts afresh.
  engine.machine.end_session();
  figures_->counters.internal_errors.add();
  return seal_reply(begun.request, FrameStatus::internal, 0, request.reply);
}

std::size_t Dispatcher::render(const protocol::Message& message, MutableBytes reply) {
  const MutableBytes body = reply.subspan(sizeof message.header);
  std::size_t body_bytes = 0;
  if (message.header.op == protocol::Op::stats) {
    fetch_drafter_stats();
    body_bytes = stats_.write_reply(message.header.session, body);
  } else if (message.header.op == protocol::Op::spec) {
    const std::string json = protocol::offer_to_json(sessions_.offer()).dump();
    copy_bytes(std::as_bytes(std::span(json)), body);
    body_bytes = json.size();
  } else {
    body_bytes = projection_.write_reply(load<protocol::ProjectionRequest>(message.body), body);
  }
  return seal_reply(message.header, FrameStatus::ok, body_bytes, reply);
}

void Dispatcher::publish() {
  while (const Engine* engine = sessions_.drop_closed_holder(clock_)) steps_.start_over(*engine);
  if (stats_.take_want()) fetch_drafter_stats();
}

void Dispatcher::fetch_drafter_stats() {
  std::string json;
  restarts_.look(clock_());
  if (!drafter_.call(clock_(), [&](Drafter& drafter) { json = drafter.stats(); })) drafter_.check_health();
  stats_.set_drafter_report({sessions_.offer().spec.identity, std::move(json)});
}

}  // namespace dspark::worker
