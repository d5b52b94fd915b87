#pragma once

#include "dspark/engine_core.hpp"

namespace dspark::engine {

/// Each request's last drafts, which must outlast the client's round that brought them.
class Proposals {
 public:
  explicit Proposals(const EngineOptions& options);

  /// Keeps the drafts up to the first that the target lacks, and gives how many those are. None is offered yet.
  std::uint32_t keep(std::uint32_t request, const Drafts& drafts);
  /// The engine is to verify the first `count` of them.
  void offer(std::uint32_t request, std::uint32_t count) { requests_[request].offered = count; }
  /// The engine has run the request, so what was offered is not to be verified again.
  void use_up(std::uint32_t request);
  void clear(std::uint32_t request) { requests_[request] = {}; }

  [[nodiscard]] Proposal offered(std::uint32_t request) const;
  /// How many were on offer at the last `use_up`.
  [[nodiscard]] std::uint32_t used(std::uint32_t request) const { return requests_[request].used; }

 private:
  struct Counts {
    std::uint32_t offered = 0;
    std::uint32_t used = 0;
    bool were_drawn = false;
  };

  void keep_distribution(std::size_t draft, std::span<const std::int32_t> support, std::span<const float> q);

  std::size_t max_drafts_;
  std::int32_t vocab_size_;
  std::vector<Counts> requests_;
  std::vector<std::int32_t> ids_;
  std::vector<std::int32_t> support_;
  std::vector<float> q_;
};

}  // namespace dspark::engine
