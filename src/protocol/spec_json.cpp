#include "protocol/spec_json.hpp"

#include "protocol/spec_fields.hpp"

namespace dspark::protocol {
namespace {

using nlohmann::json;

constexpr std::array<std::pair<const char*, bool Spec::*>, 3> kOffers = {{{"offers_greedy", &Spec::offers_greedy},
                                                                          {"offers_margins", &Spec::offers_margins},
                                                                          {"offers_sampling", &Spec::offers_sampling}}};

template <typename T>
json encode(const T& value) {
  return value;
}
json encode(const Identity& identity) { return to_hex(identity); }

void decode(const json& value, bool& flag) { flag = value.get<bool>(); }
void decode(const json& value, std::uint32_t& number) { number = whole_from_json<std::uint32_t>(value); }
void decode(const json& value, Identity& identity) { identity = parse_identity(value.get<std::string>()); }
void decode(const json& value, std::vector<std::int32_t>& taps) {
  taps.clear();
  for (const json& tap : value.get_ref<const json::array_t&>()) taps.push_back(whole_from_json<std::int32_t>(tap));
}

}  // namespace

json spec_to_json(const Spec& spec) {
  json object;
  for_each_field([&](const auto& field) {
    (field.kInGeometry ? object["geometry"] : object)[field.name] = encode(field.in(spec));
  });
  for (const auto& [name, member] : kOffers) object[name] = spec.*member;
  return object;
}

Spec spec_from_json(const json& object) {
  Spec spec;
  for_each_field([&](const auto& field) {
    const json& owner = field.kInGeometry ? object.at("geometry") : object;
    // A flag that is left out is off.
    if (std::is_same_v<decltype(field.in(spec)), bool&> && !owner.contains(field.name)) return;
    decode(owner.at(field.name), field.in(spec));
  });
  for (const auto& [name, member] : kOffers) spec.*member = object.at(name).get<bool>();
  spec.geometry.validate();
  return spec;
}

PartialSpec partial_spec_from_json(const json& object) {
  PartialSpec given;
  for_each_field([&](const auto& field) {
    if (object.contains(field.name)) decode(object.at(field.name), (given.*field.given).emplace());
  });
  return given;
}

json offer_to_json(const Offer& offer) {
  return {{"spec", spec_to_json(offer.spec)},
          {"accepts_smaller_window", offer.accepts_smaller_window},
          {"max_engines", offer.max_engines},
          {"offers_projection", offer.offers_projection},
          {"request_bytes", offer.request_bytes}};
}

Offer offer_from_json(const json& object) {
  return {spec_from_json(object.at("spec")), object.value("accepts_smaller_window", false),
          std::max(1U, whole_from_json<std::uint32_t>(object.value("max_engines", json(1)))),
          object.value("offers_projection", false),
          whole_from_json<std::uint32_t>(object.value("request_bytes", json(0)))};
}

}  // namespace dspark::protocol
