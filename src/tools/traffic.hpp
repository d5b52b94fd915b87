// A serving engine's traffic, in which prompts keep arriving among the decoding. It has no I/O or clock.
#pragma once

#include <random>
#include <utility>
#include <vector>

#include "base/clock.hpp"
#include "dspark/client.hpp"

namespace dspark::tools {

struct TrafficShape {
  /// Each prompt's length is drawn evenly between the two.
  std::uint32_t shortest_prompt = 256;
  std::uint32_t longest_prompt = 8192;
  /// The mean. An answer has from half to one and a half times as many tokens.
  std::uint32_t answer_tokens = 256;
  /// The chance that a draft stands if the one before it did.
  double acceptance = 0.8;
};

class ServingTraffic {
 public:
  struct Tally {
    std::uint64_t asks = 0;
    std::uint64_t drafted = 0;
    std::uint64_t tokens = 0;
    /// For each request, which of its rounds was the first with drafts, from 1. One past its last, if none was.
    std::vector<std::uint32_t> first_draft_rounds;
    /// The engine's, for each step.
    std::vector<Duration> waits;
  };

  ServingTraffic(const TrafficShape& shape, const Geometry& geometry, std::uint64_t seed);

  /// Tells `client` what one step of the engine has done, and gives the asks of its round. `append` is called with a
  /// slot and the positions of its new rows.
  template <typename AnyClient, typename Append>
  std::span<const Ask> step(AnyClient& client, Append append) {
    asks_.clear();
    for (std::uint32_t slot = 0; slot < requests_.size(); ++slot) {
      Request& request = requests_[slot];
      if (steps_ < request.first_step) continue;
      if (request.end >= request.last) {
        if (request.end > 0) client.release(slot);
        client.admit(slot);
        replace(request);
      }
      request.end += request.new_rows;
      append(slot, Range{request.end - std::min(request.new_rows, window_), request.end});
      asks_.push_back({.slot = slot, .anchor_token = 0, .verified = request.verified});
    }
    ++steps_;
    return asks_;
  }
  void take_round(const Round& round, Duration waited);

  /// Whether every slot has had its first request. They start one by one, as they would have arrived.
  [[nodiscard]] bool is_in_full_swing() const { return steps_ > requests_.back().first_step; }
  /// Since the last call.
  Tally take_tally() { return std::exchange(tally_, {}); }

 private:
  struct Request {
    std::uint64_t first_step = 0;
    std::int64_t end = 0;
    std::int64_t last = 0;
    std::uint32_t new_rows = 0;
    std::uint8_t verified = 0;
    /// How many it has had without drafts; nothing once it has had some.
    std::optional<std::uint32_t> first_rounds = {};
  };

  void replace(Request& request);
  std::uint32_t between(std::uint32_t lowest, std::uint32_t highest);

  TrafficShape shape_;
  std::uint32_t window_;
  std::mt19937_64 random_;
  std::vector<Request> requests_;
  std::vector<Ask> asks_;
  std::uint64_t steps_ = 0;
  Tally tally_;
};

}  // namespace dspark::tools
