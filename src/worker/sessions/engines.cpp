#include "worker/sessions/engines.hpp"

namespace dspark::worker {
namespace {

bool has_session(const Engine& engine, std::uint32_t id) {
  const auto& session = engine.machine.session();
  return session && session->id == id;
}

bool has_left(const Engine& engine, Time now) {
  return engine.holder == 0 && now - engine.holder_closed_at >= Engines::kGrace;
}

}  // namespace

Engines::Engines(const protocol::Offer& offer, std::string_view name, Figures& figures)
    : dummy_{{offer, name, figures.counters}} {
  for (EngineFigures& each : figures.engines)
    places_.push_back({{offer, name, figures.counters}, static_cast<std::uint32_t>(places_.size()), &each});
}

Engine& Engines::of_session(std::uint32_t session) {
  const auto found = std::ranges::find_if(places_, [=](const Engine& each) { return has_session(each, session); });
  return found == places_.end() ? dummy_ : *found;
}

Engine* Engines::find_place(const protocol::Header& header, const protocol::Hello& hello, Time now,
                            protocol::SlotSet& freed) {
  Engine& known = of_session(header.session);
  const auto& session = known.machine.session();
  // The state machine refuses a stale HELLO, which must change nothing.
  if (session && (hello.max_slots <= known.machine.assigned_count() || header.seq <= session->last_seq)) return &known;

  // The deployed protocol's rule, for a worker with one place: a HELLO gets every slot, whoever has them.
  const bool gets_all = places_.size() == 1;
  const bool takes_over = gets_all && (hello.extensions & protocol::kPolite) == 0;
  for (Engine& engine : places_) {
    if (!engine.machine.session() || engine.in_step || !(&engine == &known || takes_over || has_left(engine, now)))
      continue;
    engine.machine.assigned_slots().for_each([&](std::uint32_t slot) { freed.insert(slot); });
    engine.machine.end_session();
  }
  return reserve(gets_all ? dummy_.machine.assigned_count() : hello.max_slots);
}

void Engines::forget_windows(const Spec& spec, bool offers_projection) {
  for (Engine& engine : places_) engine.machine.forget_windows(spec, offers_projection);
  dummy_.machine.forget_windows(spec, offers_projection);
}

Engine* Engines::reserve(std::uint32_t slot_count) {
  protocol::SlotSet unused = dummy_.machine.assigned_slots();
  Engine* place = nullptr;
  for (Engine& engine : places_) {
    if (engine.machine.session() || engine.in_step) {
      engine.machine.assigned_slots().for_each([&](std::uint32_t slot) { unused.erase(slot); });
    } else if (place == nullptr) {
      place = &engine;
    }
  }
  protocol::SlotSet reserved;
  unused.for_each([&](std::uint32_t slot) {
    if (slot_count == 0) return;
    reserved.insert(slot);
    --slot_count;
  });
  if (place == nullptr || slot_count > 0) return nullptr;
  place->machine.assign_slots(reserved);
  return place;
}

}  // namespace dspark::worker
