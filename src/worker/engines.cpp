#include "worker/engines.hpp"

namespace dspark::worker {
namespace {

bool has_session(const Engine& engine, std::uint32_t id) {
  const auto& session = engine.machine.session();
  return session && session->id == id;
}

bool has_left(const Engine& engine, Time now) {
  return engine.holder == 0 && !engine.in_step && now - engine.holder_closed_at >= Engines::kGrace;
}

}  // namespace

Engines::Engines(const protocol::Offer& offer, std::string_view name, Figures& figures) : places_(offer.max_engines) {
  for (EngineFigures& each : figures.engines) engines_.push_back({{offer, name, figures.counters}, &each});
  if (is_shared()) engines_.push_back({{offer, name, figures.counters}, &nobodys_figures_});
}

Engine& Engines::of_session(std::uint32_t session) {
  if (!is_shared()) return engines_.front();
  const auto found = std::ranges::find_if(engines_, [=](const Engine& each) { return has_session(each, session); });
  return found == engines_.end() ? engines_.back() : *found;
}

Engine* Engines::seat(const protocol::Header& header, const protocol::Hello& hello, Time now,
                      protocol::SlotSet& freed) {
  Engine& known = of_session(header.session);
  const auto& session = known.machine.session();
  if (!is_shared()) {
    const bool taken = session && session->id != header.session && !has_left(known, now);
    return taken && (hello.extensions & protocol::kPolite) != 0 ? nullptr : &known;
  }
  // The state machine refuses a stale HELLO, which must change nothing.
  if (session && (hello.max_slots <= known.machine.assigned_count() || header.seq <= session->last_seq)) return &known;

  for (Engine& engine : engines_) {
    if (!engine.machine.session() || (&engine != &known && !has_left(engine, now))) continue;
    engine.machine.assigned_slots().for_each([&](std::uint32_t slot) { freed.insert(slot); });
    engine.machine.end_session();
  }
  return reserve(hello.max_slots);
}

Engine* Engines::reserve(std::uint32_t slot_count) {
  auto unused = protocol::SlotSet::first(front().machine.offer().spec.geometry.max_slots);
  Engine* place = nullptr;
  for (std::size_t index = 0; index < places_; ++index) {
    Engine& engine = engines_[index];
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
