#pragma once

#include "dspark/engine_core.hpp"
#include "engine/acceptance.hpp"
#include "engine/pass.hpp"

namespace dspark::engine {

/// Each request's last drafts, from the ask until the target has judged them.
class Proposals {
 public:
  /// Verdicts go to `acceptance`, and chances come from there.
  Proposals(const EngineOptions& options, Acceptance& acceptance);

  void clear(std::uint32_t request) { requests_[request] = {}; }
  /// Drafts have been asked for, to follow this pass.
  void expect(const Pass& pass);
  /// False for a request that has taken the number of one that was asked for.
  [[nodiscard]] bool is_expected(std::uint32_t request) const { return requests_[request].is_expected; }
  /// Keeps the drafts, if there are any, up to the first that the target lacks. Gives their chances.
  std::span<const float> keep(std::uint32_t request, const Drafts& drafts);
  /// The engine is to verify the first `count`, unless it has run the request since the ask.
  void offer(std::uint32_t request, std::uint32_t count, std::uint32_t width);
  [[nodiscard]] Proposal offered(std::uint32_t request) const;
  /// The engine has run the request, so its drafts are not to be verified again.
  void use_up(std::uint32_t request);
  /// Learns from the pass that used them up. Gives how many it verified.
  std::uint32_t judge(const Pass& pass);

 private:
  struct Request {
    bool is_expected = false;
    bool has_run = false;
    bool were_drawn = false;
    std::int64_t anchor_pos = -1;
    /// The token that the target chose after the anchor, if that came before the drafts did.
    std::optional<std::int32_t> sequel;
    std::uint32_t kept = 0;
    std::uint32_t offered = 0;
    std::uint32_t width = 0;
    std::uint32_t used = 0;
  };

  void keep_distribution(std::size_t draft, std::span<const std::int32_t> support, std::span<const float> q);
  [[nodiscard]] Acceptance::Confidence confidence(std::uint32_t request, std::uint32_t place) const;
  void judge_by_token(std::uint32_t request, std::uint32_t place, std::int32_t token);

  Acceptance* acceptance_;
  std::size_t max_drafts_;
  std::int32_t vocab_size_;
  std::vector<Request> requests_;
  std::vector<std::int32_t> ids_;
  std::vector<float> confidences_;
  std::vector<float> chances_;
  std::vector<std::int32_t> support_;
  std::vector<float> q_;
};

}  // namespace dspark::engine
