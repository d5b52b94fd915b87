#include "protocol/hello.hpp"

#include <fmt/format.h>

#include "protocol/spec_fields.hpp"

namespace dspark::protocol {
namespace {

constexpr std::size_t kInlineTaps = Hello{}.taps.size();

constexpr std::size_t hello_bytes(std::size_t tap_count) {
  return sizeof(Hello) + sizeof(std::int32_t) * (std::max(tap_count, kInlineTaps) - kInlineTaps);
}

constexpr std::size_t tap_offset(std::size_t index) {
  return index < kInlineTaps ? offsetof(Hello, taps) + sizeof(std::int32_t) * index : hello_bytes(index);
}

bool offers(const Spec& spec, Mode mode) {
  return (mode == Mode::greedy && spec.offers_greedy) || (mode == Mode::sampled && spec.offers_sampling);
}

/// PLI Labs' client names DeepSeek-V4.1-Flash's taps by the layers that they enter, so each is one above ours.
bool counts_taps_as_inputs(const Hello& hello, const Geometry& served) {
  const Geometry theirs;
  return hello.extensions == 0 && served.hidden == theirs.hidden && served.noise_token == theirs.noise_token &&
         std::ranges::equal(served.taps, theirs.taps, {}, [](std::int32_t tap) { return std::int64_t{tap} + 1; }) &&
         hello.taps[0] == theirs.taps[0];
}

/// Calls `conflict(status, field, asked, offered)` for each check that the HELLO fails, in the protocol's order.
template <typename Conflict>
void find_conflicts(Bytes body, const Offer& offer, Conflict conflict) {
  const Hello hello = read_hello(body);
  const Spec& worker = offer.spec;
  const Geometry& geometry = worker.geometry;
  if (body.size() != hello_bytes(hello.tap_count)) {
    return conflict(FrameStatus::malformed, "the body's length", body.size(), hello_bytes(hello.tap_count));
  }
  if (hello.lowest_protocol > kVersion || hello.highest_protocol < kVersion) {
    return conflict(FrameStatus::bad_version, "the protocol version", hello.lowest_protocol, kVersion);
  }
  if (hello.identity != worker.identity) {
    conflict(FrameStatus::identity_mismatch, "identity", hello.identity, worker.identity);
  }
  if (hello.markov_identity != worker.markov_identity) {
    conflict(FrameStatus::identity_mismatch, "markov_identity", hello.markov_identity, worker.markov_identity);
  }

  const auto require = [&](bool holds, std::string_view field, std::int64_t asked, std::int64_t offered) {
    if (!holds) conflict(FrameStatus::config_mismatch, field, asked, offered);
  };
  const auto equal = [&](std::string_view field, std::int64_t asked, std::int64_t offered) {
    require(asked == offered, field, asked, offered);
  };
  const auto at_most = [&](std::string_view field, std::int64_t asked, std::int64_t offered) {
    require(asked > 0 && asked <= offered, field, asked, offered);
  };
  equal("num_spec", hello.num_spec, geometry.num_spec);
  require(offer.accepts_window(hello.window), "window", hello.window, geometry.window);
  equal("hidden", hello.hidden, geometry.hidden);
  equal("the number of taps", hello.tap_count, std::ssize(geometry.taps));
  const std::int32_t shift = counts_taps_as_inputs(hello, geometry) ? 1 : 0;
  for (std::size_t i = 0; i < std::min<std::size_t>(hello.tap_count, geometry.taps.size()); ++i) {
    equal("a layer in taps", load<std::int32_t>(body, tap_offset(i)), geometry.taps[i] + shift);
  }
  const RowFormat format = row_format_for(hello, geometry, offer.offers_projection);
  equal("the payload kind", hello.payload_kind, payload_kind_of(format));
  equal("row_bytes", hello.row_bytes, static_cast<std::int64_t>(format.row_bytes()));
  equal("noise_token", hello.noise_token, geometry.noise_token);
  equal("vocab_size", hello.vocab_size, geometry.vocab_size);
  require(offers(worker, Mode{hello.sample_mode}), "the sample mode (1 greedy, 2 sampled)", hello.sample_mode,
          worker.offers_greedy ? 1 : 2);
  at_most("max_slots", hello.max_slots, offer.max_slots(hello.extensions));
  at_most("max_rows", hello.max_rows, geometry.max_rows);
  at_most("max_model_len", hello.max_model_len, worker.max_model_len);
}

void add_clause(std::string& text, std::string_view clause) { text.append(text.empty() ? "" : "; ").append(clause); }

}  // namespace

std::vector<std::byte> make_hello(const Spec& spec, Mode mode, std::string_view client_name, std::uint32_t extensions,
                                  RowFormat::States states) {
  const Geometry& geometry = spec.geometry;
  const RowFormat format = RowFormat::of(geometry, states);
  std::vector<std::byte> body(hello_bytes(geometry.taps.size()));
  store(body, 0,
        Hello{.num_spec = geometry.num_spec,
              .window = geometry.window,
              .hidden = geometry.hidden,
              .tap_count = static_cast<std::uint32_t>(geometry.taps.size()),
              .payload_kind = payload_kind_of(format),
              .row_bytes = static_cast<std::uint32_t>(format.row_bytes()),
              .noise_token = geometry.noise_token,
              .vocab_size = geometry.vocab_size,
              .max_model_len = spec.max_model_len,
              .max_slots = geometry.max_slots,
              .max_rows = geometry.max_rows,
              .sample_mode = static_cast<std::uint32_t>(mode),
              .extensions = extensions,
              .identity = spec.identity,
              .markov_identity = spec.markov_identity,
              .name = padded<48>(client_name)});
  for (std::size_t i = 0; i < geometry.taps.size(); ++i) store(body, tap_offset(i), geometry.taps[i]);
  return body;
}

HelloReply make_hello_reply(const Offer& offer, std::string_view worker_name, const Hello& asked) {
  const Spec& spec = offer.spec;
  return {.max_slots = offer.max_slots(asked.extensions),
          .max_rows = spec.geometry.max_rows,
          .capabilities = kCanBf16Taps | (offer.offers_projection ? kCanProjected : 0) |
                          (spec.offers_margins ? kCanMargins : 0) | (spec.offers_sampling ? kCanSample : 0),
          .window = offer.accepts_window(asked.window) ? asked.window : spec.geometry.window,
          .num_spec = spec.geometry.num_spec,
          .identity = spec.identity,
          .markov_identity = spec.markov_identity,
          .name = padded<40>(worker_name)};
}

FrameStatus judge_hello(Bytes body, const Offer& offer) {
  FrameStatus first = FrameStatus::ok;
  find_conflicts(body, offer, [&](FrameStatus status, const auto&...) {
    if (first == FrameStatus::ok) first = status;
  });
  return first;
}

std::string explain_refusal(Bytes body, const Offer& offer) {
  std::string text;
  find_conflicts(
      body, offer, [&]<typename T>(FrameStatus, std::string_view field, const T& asked, const auto& offered) {
        if constexpr (std::is_same_v<T, Identity>) {
          add_clause(text, fmt::format(
                               "its {} is {} and ours is {} (if the weights do match, start the worker with its value)",
                               field, to_hex(asked), to_hex(offered)));
        } else {
          add_clause(text, fmt::format("it has {} for {}, and this worker has {}", asked, field, offered));
        }
      });
  return text;
}

std::string describe_mismatch(const Offer& offer, const Spec& client, Mode mode) {
  std::string text;
  for_each_field([&](const auto& field) {
    const auto& ours = field.in(client);
    const auto& theirs = field.in(offer.spec);
    const bool may_be_less =
        field.agreement == Agreement::at_most || (field.agreement == Agreement::window && offer.accepts_smaller_window);
    if (ours == theirs || (may_be_less && ours < theirs)) return;
    add_clause(text, fmt::format("{} is {} here and {} on the worker", field.name, to_text(ours), to_text(theirs)));
  });
  if (!offers(offer.spec, mode)) {
    add_clause(text, fmt::format("the worker does not offer {} mode", mode == Mode::sampled ? "sampled" : "greedy"));
  }
  return text;
}

std::string describe_mismatch(const HelloReply& reply, const Spec& client, Mode mode) {
  if (reply.protocol != kVersion) {
    return fmt::format("the protocol version is {} here and {} on the worker", kVersion, reply.protocol);
  }
  if ((reply.capabilities & kCanBf16Taps) == 0) return "the worker does not take bf16 rows";
  // What the reply leaves out is taken to agree.
  Spec worker = overlay({.window = reply.window,
                         .num_spec = reply.num_spec,
                         .max_slots = reply.max_slots,
                         .max_rows = reply.max_rows,
                         .identity = reply.identity,
                         .markov_identity = reply.markov_identity},
                        client);
  worker.offers_greedy = true;
  worker.offers_sampling = (reply.capabilities & kCanSample) != 0;
  return describe_mismatch(Offer{worker}, client, mode);
}

}  // namespace dspark::protocol
