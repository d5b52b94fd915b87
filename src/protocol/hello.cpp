#include "protocol/hello.hpp"

#include <fmt/format.h>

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

HelloVerdict judge_configuration(const Hello& hello, Bytes body, const Spec& worker) {
  const Geometry& geometry = worker.geometry;
  HelloVerdict verdict;
  const auto require = [&](bool holds, std::string_view field, std::int64_t asked, std::int64_t offered) {
    if (!holds && verdict.status == FrameStatus::ok) verdict = {FrameStatus::config_mismatch, field, asked, offered};
  };
  const auto equal = [&](std::string_view field, std::int64_t asked, std::int64_t offered) {
    require(asked == offered, field, asked, offered);
  };
  const auto at_most = [&](std::string_view field, std::int64_t asked, std::int64_t offered) {
    require(asked > 0 && asked <= offered, field, asked, offered);
  };
  equal("num_spec", hello.num_spec, geometry.num_spec);
  equal("window", hello.window, geometry.window);
  equal("hidden", hello.hidden, geometry.hidden);
  equal("the number of taps", hello.tap_count, std::ssize(geometry.taps));
  for (std::size_t i = 0; i < std::min<std::size_t>(hello.tap_count, geometry.taps.size()); ++i) {
    equal("a layer in taps", load<std::int32_t>(body, tap_offset(i)), geometry.taps[i]);
  }
  equal("the payload kind", hello.payload_kind, kPayloadBf16Taps);
  equal("row_bytes", hello.row_bytes, static_cast<std::int64_t>(geometry.row_bytes()));
  equal("noise_token", hello.noise_token, geometry.noise_token);
  equal("vocab_size", hello.vocab_size, geometry.vocab_size);
  require(offers(worker, Mode{hello.sample_mode}), "the sample mode (1 greedy, 2 sampled)", hello.sample_mode,
          worker.offers_greedy ? 1 : 2);
  at_most("max_slots", hello.max_slots, geometry.max_slots);
  at_most("max_rows", hello.max_rows, geometry.max_rows);
  at_most("max_model_len", hello.max_model_len, worker.max_model_len);
  return verdict;
}

}  // namespace

std::vector<std::byte> make_hello(const Spec& spec, Mode mode, std::string_view client_name) {
  const Geometry& geometry = spec.geometry;
  std::vector<std::byte> body(hello_bytes(geometry.taps.size()));
  store(body, 0,
        Hello{.num_spec = geometry.num_spec,
              .window = geometry.window,
              .hidden = geometry.hidden,
              .tap_count = static_cast<std::uint32_t>(geometry.taps.size()),
              .row_bytes = static_cast<std::uint32_t>(geometry.row_bytes()),
              .noise_token = geometry.noise_token,
              .vocab_size = geometry.vocab_size,
              .max_model_len = spec.max_model_len,
              .max_slots = geometry.max_slots,
              .max_rows = geometry.max_rows,
              .sample_mode = static_cast<std::uint32_t>(mode),
              .identity = spec.identity,
              .markov_identity = spec.markov_identity,
              .name = padded<48>(client_name)});
  for (std::size_t i = 0; i < geometry.taps.size(); ++i) store(body, tap_offset(i), geometry.taps[i]);
  return body;
}

HelloReply make_hello_reply(const Spec& spec, std::string_view worker_name) {
  return {
      .max_slots = spec.geometry.max_slots,
      .max_rows = spec.geometry.max_rows,
      .capabilities = kCanBf16Taps | (spec.offers_margins ? kCanMargins : 0) | (spec.offers_sampling ? kCanSample : 0),
      .window = spec.geometry.window,
      .num_spec = spec.geometry.num_spec,
      .identity = spec.identity,
      .markov_identity = spec.markov_identity,
      .name = padded<40>(worker_name)};
}

HelloVerdict judge_hello(Bytes body, const Spec& worker) {
  const auto hello = body.size() < sizeof(Hello) ? Hello{} : load<Hello>(body);
  if (body.size() != hello_bytes(hello.tap_count)) {
    return {FrameStatus::malformed, "the body's length", std::ssize(body),
            static_cast<std::int64_t>(hello_bytes(hello.tap_count))};
  }
  if (hello.lowest_protocol > kVersion || hello.highest_protocol < kVersion) {
    return {FrameStatus::bad_version, "the protocol version", hello.lowest_protocol, kVersion};
  }
  if (hello.identity != worker.identity) return {FrameStatus::identity_mismatch, "identity"};
  if (hello.markov_identity != worker.markov_identity) return {FrameStatus::identity_mismatch, "markov_identity"};
  return judge_configuration(hello, body, worker);
}

std::string describe_mismatch(const HelloReply& reply, const Spec& client, Mode mode) {
  const Geometry& geometry = client.geometry;
  const auto differs = [](std::string_view field, const auto& ours, const auto& theirs) {
    return fmt::format("{} is {} here and {} on the worker", field, ours, theirs);
  };
  if (reply.protocol != kVersion) return differs("the protocol version", kVersion, reply.protocol);
  if (reply.identity != client.identity) return differs("identity", to_hex(client.identity), to_hex(reply.identity));
  if (reply.markov_identity != client.markov_identity) {
    return differs("markov_identity", to_hex(client.markov_identity), to_hex(reply.markov_identity));
  }
  if (reply.window != geometry.window) return differs("window", geometry.window, reply.window);
  if (reply.num_spec != geometry.num_spec) return differs("num_spec", geometry.num_spec, reply.num_spec);
  if (reply.max_slots < geometry.max_slots) return differs("max_slots", geometry.max_slots, reply.max_slots);
  if (reply.max_rows < geometry.max_rows) return differs("max_rows", geometry.max_rows, reply.max_rows);
  if ((reply.capabilities & kCanBf16Taps) == 0) return "the worker does not take bf16 rows";
  if (mode == Mode::sampled && (reply.capabilities & kCanSample) == 0) return "the worker does not offer sampled mode";
  return {};
}

}  // namespace dspark::protocol
